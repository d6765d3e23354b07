// Prefill: each warp has its own queries. A step is as long as the registers allow.
//
// A deterministic decode runs this kernel too, so the same instructions give both their bits. Its
// grid's y may spread the strands among blocks; otherwise one block merges them as it goes.
#include <algorithm>

#include "kernels/cuda/attention_fast.h"
#include "kernels/cuda/attention_loop.h"
#include "kernels/cuda/attention_merge.h"
#include "kernels/cuda/common.h"

namespace lockstep::cuda {
namespace {

constexpr int kPrefillQueries = kAttentionWarps * kWarpQueries;

template <typename Element, int kDim>
using PrefillShape = AttentionShape<Element, kDim, kDim == 256 ? 32 : 64, 3, true>;

// Those that hold any key that a run sees, in order. Unless deterministic, one holds them all.
template <typename Shape>
class Strands {
 public:
  LOCKSTEP_DEVICE Strands(const FastParams& params, const Queries& queries)
      : keys_(VisibleKeys(queries.Position(0), queries.Position(queries.size() - 1),
                          params.attention.window)),
        gap_(params.gap) {}

  LOCKSTEP_DEVICE int size() const {
    return gap_ == 0 ? 1 : min(CeilDiv(keys_.end, kSplitKeys) - first_split(), kNumStrands);
  }

  LOCKSTEP_DEVICE Walk operator[](int index) const {
    if (gap_ == 0) return {keys_, Shape::FirstStep(keys_)};
    // The splits from the next multiple of kNumStrands on are in the lowest strands.
    const int num_lowest = max(first_split() % kNumStrands + size() - kNumStrands, 0);
    const int split = first_split() + index - num_lowest + (index < num_lowest ? size() : 0);
    return {keys_, max(split * kSplitKeys, keys_.begin / Shape::kStepKeys * Shape::kStepKeys),
            gap_};
  }

 private:
  LOCKSTEP_DEVICE int first_split() const { return keys_.begin / kSplitKeys; }

  Range keys_;
  int gap_;
};

// One query's result over some strands. Each of its four lanes has a denominator of its own, so
// that a lane reads back only what it wrote itself.
template <int kDim>
struct alignas(16) StrandPartial {
  float values[kDim];
  Denominator denominators[4];
};

// The scratch starts with the arrivals: [run], zero between launches. Then come partials:
// [tile][head][strand] if strands are spread, or else [row][head].
template <int kDim>
LOCKSTEP_DEVICE StrandPartial<kDim>* PartialsOf(const FastParams& params, int run,
                                                const Queries& queries, int query) {
  const AttentionParams& p = params.attention;
  auto* partials =
      reinterpret_cast<StrandPartial<kDim>*>(static_cast<int*>(p.scratch) + kMaxSplitBlocks);
  if (gridDim.y == 1)
    return partials + queries.Row(query) * p.heads.num_heads + queries.Head(query);
  const int tile = run / params.runs_per_group / p.heads.num_kv_heads;
  return partials + (tile * p.heads.num_heads + queries.Head(query)) * kNumStrands;
}

// Joins the result of one of the lane's queries to `partial`, or starts that with it.
template <typename Shape>
LOCKSTEP_DEVICE void Deposit(const WarpAttention<Shape>& warp, int half, bool joins,
                             StrandPartial<Shape::kDim>& partial) {
  Denominator& denominator = partial.denominators[LaneIndex() % 4];
  const Join join(joins ? denominator : Denominator{}, warp.denominator(half));
  denominator = join.denominator();
  warp.ForEachPair(half, [&](int column, float x, float y) {
    auto& pair = *reinterpret_cast<float2*>(&partial.values[column]);
    const float2 earlier = joins ? pair : float2{};
    pair = {join.Sum(earlier.x, x), join.Sum(earlier.y, y)};
  });
}

// Later rows have more keys, so they start first.
LOCKSTEP_DEVICE int RunOfBlock() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

// What a block has to do. It is found anew for each phase, since the loop over keys has no
// registers to keep it in.
template <typename Shape>
struct Task {
  int run = RunOfBlock();
  int spread = static_cast<int>(gridDim.y);
  Queries queries;
  Strands<Shape> strands;

  explicit LOCKSTEP_DEVICE Task(const FastParams& params)
      : queries(FindRun(params, run, kPrefillQueries)), strands(params, queries) {}
};

// Writes a warp's outputs if there is one strand, and else its partials. Returns whether it is
// done.
template <typename Shape>
LOCKSTEP_DEVICE bool FinishStrand(const FastParams& params, int strand,
                                  const WarpAttention<Shape>& warp) {
  const auto [run, spread, queries, strands] = Task<Shape>(params);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = WarpIndex() * kWarpQueries + warp.Query(half);
    if (query >= queries.size()) continue;
    if (strands.size() > 1) {
      Deposit(warp, half, /*joins=*/spread == 1 && strand > 0,
              PartialsOf<Shape::kDim>(params, run, queries, query)[spread == 1 ? 0 : strand]);
      continue;
    }
    BFloat16* out = queries.template In<Shape::kDim>(params.attention.out, query);
    const Denominator denominator = warp.denominator(half);
    warp.ForEachPair(half, [&](int column, float x, float y) {
      *reinterpret_cast<uint32_t*>(out + column) =
          PackBFloat16(Normalized(x, denominator), Normalized(y, denominator));
    });
  }
  return strands.size() == 1;
}

template <typename Shape>
LOCKSTEP_DEVICE void MergeStrands(const FastParams& params, const Task<Shape>& task) {
  const AttentionParams& p = params.attention;
  const Queries& queries = task.queries;
  const int num_strands = task.strands.size();
  int* arrivals = static_cast<int*>(p.scratch) + task.run;
  if (task.spread > 1 &&
      !ArrivesLast(arrivals, min(task.spread, num_strands), SharedMemory<bool>()))
    return;
  ForEachOutputQuad<Shape::kDim>(queries, [&](int query, int column) {
    const auto* partials = PartialsOf<Shape::kDim>(params, task.run, queries, query);
    const auto load = [&](int i) {
      return PartialQuad{LoadQuad(&partials[i].values[column]), partials[i].denominators[0]};
    };
    const PartialQuad quad = task.spread == 1 ? load(0) : Merge<8>(num_strands, load);
    StoreQuad(quad.Result(), queries.In<Shape::kDim>(p.out, query) + column);
  });
}

template <typename Element, int kDim>
__global__ void __launch_bounds__(kAttentionThreads, kDim == 64 ? 3 : 2)
    PrefillKernel(const FastParams params) {
  using Shape = PrefillShape<Element, kDim>;
  const AttentionParams& p = params.attention;
  int strand = static_cast<int>(blockIdx.y);
  const Queries queries = FindRun(params, RunOfBlock(), kPrefillQueries);
  if (queries.size() <= 0) return;
  if (queries.first_input.slot < 0) {
    if (strand == 0) StoreZeros<kDim>(queries, p.out);
    return;
  }
  if (strand >= Strands<Shape>(params, queries).size()) return;

#pragma unroll 1
  for (;; strand += static_cast<int>(gridDim.y)) {
    const Task<Shape> task(params);
    if (strand >= task.strands.size()) return MergeStrands(params, task);
    WarpAttention<Shape> warp;
    warp.Run(p, task.queries, WarpIndex() * kWarpQueries, task.strands[strand]);
    if (FinishStrand(params, strand, warp)) return;
    __syncthreads();  // Frees the ring, and shows the block its partials.
  }
}

template <typename Element, int kDim>
void LaunchPrefill(const FastParams& params, int spread, Stream stream) {
  static_assert(StrandScratchBytes(kDim, 1, 1, 0) ==
                kMaxSplitBlocks * sizeof(int) + sizeof(StrandPartial<kDim>));
  Launch(PrefillKernel<Element, kDim>, dim3(params.num_runs(), spread), kAttentionThreads,
         PrefillShape<Element, kDim>::kSharedBytes, stream, params);
}

}  // namespace

void FastPrefill(const AttentionParams& p, Stream stream) {
  VisitFastShape(p, [&]<typename Element, int kDim>() {
    LaunchPrefill<Element, kDim>(FastParams(p, kMaxTileRows, kPrefillQueries), 1, stream);
  });
}

void FastDeterministicDecode(const AttentionParams& p, Stream stream) {
  const FastParams params(p, 1, kPrefillQueries);
  const bool spreads = p.num_tiles * p.heads.num_heads <= kMaxSpreadQueries;
  const int spread = spreads ? std::min(MaxSplits(p, params.num_runs()), kNumStrands) : 1;
  VisitFastShape(p, [&]<typename Element, int kDim>() {
    LaunchPrefill<Element, kDim>(params, spread, stream);
  });
}

}  // namespace lockstep::cuda
