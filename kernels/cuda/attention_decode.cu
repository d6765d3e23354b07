// Decode: the grid's y splits a sequence's keys among blocks, and each block splits its own among
// its warps, which never wait for each other. All of its ring, mostly 64 KB, but one buffer is in
// flight.
#include <algorithm>

#include "kernels/cuda/attention_fast.h"
#include "kernels/cuda/attention_loop.h"
#include "kernels/cuda/attention_merge.h"
#include "kernels/cuda/common.h"
#include "kernels/cuda/rotation.h"

namespace lockstep::cuda {
namespace {

constexpr int kDecodeStepKeys = 64;
constexpr int kMaxSplits = 64;  // One block merges them all.
// A merge is several trips to memory, so a few steps are not worth splitting.
constexpr int kMaxUnsplitSteps = 4;
constexpr int kMinSplitSteps = 2;

template <typename Element, int kDim>
using DecodeShape = AttentionShape<Element, kDim, kDecodeStepKeys,
                                   std::min<int>(1024 / (kDim * sizeof(Element)), 8), false>;

// Attention over some of the keys, for a whole run.
template <int kDim>
struct alignas(16) Partial {
  float values[kWarpQueries][kDim + 8];  // Padded against bank conflicts.
  Denominator denominators[kWarpQueries];
};

template <int kBatch, int kDim>
LOCKSTEP_DEVICE PartialQuad MergePartials(const Partial<kDim>* partials, int count, int query,
                                          int column) {
  return Merge<kBatch>(count, [&](int i) {
    return PartialQuad{LoadQuad(&partials[i].values[query][column]),
                       partials[i].denominators[query]};
  });
}

template <int kDim>
struct DecodeScratch {
  int arrivals[kMaxSplitBlocks];          // [run], zero between launches.
  Partial<kDim> splits[kMaxSplitBlocks];  // [run][split]
};

// What shared memory holds once the ring is done with.
template <int kDim>
struct DecodeResults {
  Partial<kDim> warps[kAttentionWarps];
  bool is_last;
};

struct DecodeParams : FastParams {
  bool rotates;
  RotateParams rotation;
};

// What shared memory holds before the ring starts.
template <int kDim>
struct RotatedQueries {
  BFloat16 queries[kWarpQueries][kDim + 8];  // Padded against bank conflicts.
  MixingRows mixing[kAttentionWarps];
};

// Every block rotates its own queries, and each that will read the newest key and value writes
// them first. So no block waits for another, and those that write the same bytes agree on them.
template <typename Element, int kDim>
LOCKSTEP_DEVICE void RotateRun(const RotateParams& p, const Queries& queries, bool has_newest_key,
                               RotatedQueries<kDim>& out) {
#pragma unroll 1
  for (int i = WarpIndex(); i < queries.size() + has_newest_key; i += kAttentionWarps) {
    const int head = i < queries.size() ? queries.Head(i) : p.heads.num_heads + queries.kv_head;
    RotateHead<BFloat16, Element>(p, queries.first_row, head, out.queries[i % kWarpQueries],
                                  &out.mixing[WarpIndex()]);
    __syncwarp();
  }
  __syncthreads();
}

template <typename Element, int kDim>
__global__ void __launch_bounds__(kAttentionThreads, kDim == 64 ? 3 : 2)
    DecodeKernel(const DecodeParams params) {
  using Shape = DecodeShape<Element, kDim>;
  AwaitEarlierKernels();
  const AttentionParams& p = params.attention;
  const int run = static_cast<int>(blockIdx.x);
  const int split = static_cast<int>(blockIdx.y);
  const int max_splits = static_cast<int>(gridDim.y);
  const Queries queries = FindRun(params, run, kWarpQueries);
  if (queries.size() <= 0) return;
  if (queries.first_input.slot < 0) {
    if (split == 0) StoreZeros<kDim>(queries, p.out);
    return;
  }

  // Split: the sequence's length decides how many of the grid's splits have work.
  const int position = queries.first_input.position;
  const Range visible = VisibleKeys(position, position, p.window);
  const int num_steps = CeilDiv(visible.end - Shape::FirstStep(visible), kDecodeStepKeys);
  const int split_steps = num_steps <= kMaxUnsplitSteps
                              ? num_steps
                              : max(CeilDiv(num_steps, max_splits), kMinSplitSteps);
  const int num_splits = CeilDiv(num_steps, split_steps);
  if (split >= num_splits) return;
  const int split_keys = split_steps * kDecodeStepKeys;
  const int first_key = Shape::FirstStep(visible) + split * split_keys;
  const Range keys = {max(first_key, visible.begin), min(first_key + split_keys, visible.end)};

  WarpAttention<Shape> warp;
  auto& rotated = SharedMemory<RotatedQueries<kDim>>();
  if (params.rotates)
    RotateRun<Element>(params.rotation, queries, split == num_splits - 1, rotated);
  warp.LoadQueries([&](int query) -> const BFloat16* {
    return params.rotates ? rotated.queries[min(query, queries.size() - 1)]
                          : queries.In<kDim>(p.qkv, query);
  });
  if (params.rotates) __syncthreads();  // Frees the ring.
  warp.Run(p, queries, 0, {keys, Shape::FirstStep(keys)});

  // Merge the warps.
  auto& results = SharedMemory<DecodeResults<kDim>>();
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = warp.Query(half);
    if (query >= queries.size()) continue;
    Partial<kDim>& own = results.warps[WarpIndex()];
    warp.ForEachPair(half, [&](int column, float x, float y) {
      *reinterpret_cast<float2*>(&own.values[query][column]) = {x, y};
    });
    if (LaneIndex() % 4 == 0) own.denominators[query] = warp.denominator(half);
  }
  __syncthreads();

  auto* scratch = static_cast<DecodeScratch<kDim>*>(p.scratch);
  ForEachOutputQuad<kDim>(queries, [&](int query, int column) {
    const PartialQuad quad =
        MergePartials<kAttentionWarps>(results.warps, kAttentionWarps, query, column);
    if (num_splits == 1) return StoreQuad(quad.Result(), queries.In<kDim>(p.out, query) + column);
    Partial<kDim>& own = scratch->splits[run * max_splits + split];
    StoreQuad(quad.values, &own.values[query][column]);
    if (column == 0) own.denominators[query] = quad.denominator;
  });

  // Merge the splits.
  if (num_splits == 1 || !ArrivesLast(&scratch->arrivals[run], num_splits, results.is_last)) return;
  ForEachOutputQuad<kDim>(queries, [&](int query, int column) {
    const PartialQuad quad =
        MergePartials<16>(&scratch->splits[run * max_splits], num_splits, query, column);
    StoreQuad(quad.Result(), queries.In<kDim>(p.out, query) + column);
  });
}

template <typename Element, int kDim>
void LaunchDecode(const AttentionParams& p, const RotateParams* rotation, Stream stream) {
  constexpr size_t kSharedBytes = DecodeShape<Element, kDim>::kSharedBytes;
  static_assert(sizeof(DecodeResults<kDim>) <= kSharedBytes);
  static_assert(sizeof(RotatedQueries<kDim>) <= DecodeShape<Element, kDim>::kRingBytes);
  static_assert(sizeof(DecodeScratch<kDim>) == DecodeScratchBytes(kDim));
  const DecodeParams params = {FastParams(p, 1, kWarpQueries), rotation != nullptr,
                               rotation ? *rotation : RotateParams{}};
  Launch(DecodeKernel<Element, kDim>, dim3(params.num_runs(), MaxSplits(p, params.num_runs())),
         kAttentionThreads, kSharedBytes, stream, params, p.starts_early);
}

}  // namespace

// Enough for two blocks on each multiprocessor, unless no sequence can be long enough to use them.
int MaxSplits(const AttentionParams& p, int num_runs) {
  const int max_keys = std::min(p.window, p.cache.num_entries * kBlockTokens);
  return std::max(1, std::min({CeilDiv(2 * p.num_multiprocessors, num_runs),
                               CeilDiv(max_keys, kMinSplitSteps * kDecodeStepKeys),
                               kMaxSplitBlocks / num_runs, kMaxSplits}));
}

void FastDecode(const AttentionParams& p, const RotateParams* rotation, Stream stream) {
  VisitFastShape(
      p, [&]<typename Element, int kDim>() { LaunchDecode<Element, kDim>(p, rotation, stream); });
}

}  // namespace lockstep::cuda
