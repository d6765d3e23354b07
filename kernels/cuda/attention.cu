#include <algorithm>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_loop.h"
#include "kernels/cuda/common.h"
#include "kernels/cuda/kv_cache.h"

namespace lockstep::cuda {
namespace {

// Both fast kernels have a run of queries for each index along the grid's x.
struct FastParams {
  AttentionParams attention;
  int runs_per_group;

  FastParams(const AttentionParams& p, int tile_rows, int run_size)
      : attention(p),
        runs_per_group(
            CeilDiv(tile_rows * std::min(p.heads.group_size, p.heads.num_heads), run_size)) {}

  int num_runs() const {
    return attention.num_tiles * attention.heads.num_kv_heads * runs_per_group;
  }
};

// The run is empty, or of negative size, if its tile or its group is too small to reach it.
LOCKSTEP_DEVICE Queries FindRun(const FastParams& params, int index, int run_size) {
  const AttentionParams& p = params.attention;
  const int group = index / params.runs_per_group;
  const QueryTile tile = p.tiles[group / p.heads.num_kv_heads];
  const int kv_head = group % p.heads.num_kv_heads;
  const int first_head = kv_head * p.heads.group_size - p.heads.first_in_group;
  const Range heads = {max(first_head, 0), min(first_head + p.heads.group_size, p.heads.num_heads)};
  const int first = index % params.runs_per_group * run_size;
  return {tile.first_row, p.rows[tile.first_row], kv_head, heads,
          Range{first, min(first + run_size, tile.num_rows * heads.size())}};
}

// Shares out the quads of a run's outputs among the block, as visit(query, column).
template <int kDim, typename Visit>
LOCKSTEP_DEVICE void ForEachOutputQuad(const Queries& queries, Visit visit) {
#pragma unroll 1
  for (int i = 4 * ThreadIndex(); i < queries.size() * kDim; i += 4 * kAttentionThreads) {
    visit(i / kDim, i % kDim);
  }
}

template <int kDim>
LOCKSTEP_DEVICE void StoreZeros(const Queries& queries, Matrix out) {
  ForEachOutputQuad<kDim>(queries, [&](int query, int column) {
    StoreQuad({}, queries.In<kDim>(out, query) + column);
  });
}

// Prefill: each warp has its own queries. A step is as long as the registers allow.

constexpr int kPrefillQueries = kAttentionWarps * kWarpQueries;

template <typename Element, int kDim>
using PrefillShape = AttentionShape<Element, kDim, kDim == 256 ? 32 : 64, 3, true>;

template <typename Element, int kDim>
__global__ void __launch_bounds__(kAttentionThreads, kDim == 64 ? 3 : 2)
    PrefillKernel(const FastParams params) {
  const AttentionParams& p = params.attention;
  // Later rows have more keys, so they start first.
  const Queries queries =
      FindRun(params, static_cast<int>(gridDim.x - 1 - blockIdx.x), kPrefillQueries);
  if (queries.size() <= 0) return;
  if (queries.first_input.slot < 0) return StoreZeros<kDim>(queries, p.out);

  const int first_query = WarpIndex() * kWarpQueries;
  WarpAttention<PrefillShape<Element, kDim>> warp;
  warp.Run(p, queries, first_query,
           VisibleKeys(queries.Position(0), queries.Position(queries.size() - 1), p.window));

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first_query + warp.Query(half);
    if (query >= queries.size()) continue;
    BFloat16* out = queries.In<kDim>(p.out, query);
    const float inverse = __fdividef(1, warp.sum_of_weights(half));
    warp.ForEachPair(half, [&](int column, float x, float y) {
      *reinterpret_cast<uint32_t*>(out + column) = PackBFloat16(x * inverse, y * inverse);
    });
  }
}

template <typename Element, int kDim>
void LaunchPrefill(const AttentionParams& p, Stream stream) {
  const FastParams params(p, kMaxTileRows, kPrefillQueries);
  Launch(PrefillKernel<Element, kDim>, params.num_runs(), kAttentionThreads,
         PrefillShape<Element, kDim>::kSharedBytes, stream, params);
}

// Decode: the grid's y splits a sequence's keys among blocks, and each block splits its own among
// its warps, which never wait for each other. All of its ring, mostly 64 KB, but one buffer is in
// flight.

constexpr int kDecodeStepKeys = 64;
constexpr int kMaxSplits = 64;  // One block merges them all.
// A merge is several trips to memory, so a few steps are not worth splitting.
constexpr int kMaxUnsplitSteps = 4;
constexpr int kMinSplitSteps = 2;

template <typename Element, int kDim>
using DecodeShape = AttentionShape<Element, kDim, kDecodeStepKeys,
                                   std::min<int>(1024 / (kDim * sizeof(Element)), 8), false>;

// Attention over some of the keys, for a quad of one query's outputs.
struct PartialQuad {
  Quad values = {};
  float highest = kNoScore;
  float sum_of_weights = 0;

  LOCKSTEP_DEVICE void Add(const PartialQuad& other) {
    const float joint = fmaxf(highest, other.highest);
    const float own_share = exp2f(highest - joint);
    const float other_share = exp2f(other.highest - joint);
    values = values * own_share + other.values * other_share;
    sum_of_weights = sum_of_weights * own_share + other.sum_of_weights * other_share;
    highest = joint;
  }

  LOCKSTEP_DEVICE Quad Result() const { return values * __fdividef(1, sum_of_weights); }
};

// The same for a whole run.
template <int kDim>
struct alignas(16) Partial {
  float values[kWarpQueries][kDim + 8];  // Padded against bank conflicts.
  float highest[kWarpQueries];
  float sum_of_weights[kWarpQueries];
};

// Adds them in order, having started kBatch loads at a time.
template <int kBatch, int kDim>
LOCKSTEP_DEVICE PartialQuad Merge(const Partial<kDim>* partials, int count, int query, int column) {
  PartialQuad total;
  for (int first = 0; first < count; first += kBatch) {
    PartialQuad batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= count) continue;
      const Partial<kDim>& partial = partials[first + i];
      batch[i] = {LoadQuad(&partial.values[query][column]), partial.highest[query],
                  partial.sum_of_weights[query]};
    }
#pragma unroll
    for (const PartialQuad& quad : batch) total.Add(quad);
  }
  return total;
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

// Whether this is the last of `count` blocks to get here. If so, it sees what the others wrote.
LOCKSTEP_DEVICE bool ArrivesLast(int* arrivals, int count, bool& shared_answer) {
  __syncthreads();
  if (ThreadIndex() == 0) {
    __threadfence();  // Thanks to the barriers, these fences order the whole block's accesses.
    shared_answer = atomicAdd(arrivals, 1) == count - 1;
    if (shared_answer) *arrivals = 0;
    __threadfence();
  }
  __syncthreads();
  return shared_answer;
}

template <typename Element, int kDim>
__global__ void __launch_bounds__(kAttentionThreads, kDim == 64 ? 3 : 2)
    DecodeKernel(const FastParams params) {
  using Shape = DecodeShape<Element, kDim>;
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

  WarpAttention<Shape> warp;
  warp.Run(p, queries, 0,
           {max(first_key, visible.begin), min(first_key + split_keys, visible.end)});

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
    if (LaneIndex() % 4 != 0) continue;
    own.highest[query] = warp.highest(half);
    own.sum_of_weights[query] = warp.sum_of_weights(half);
  }
  __syncthreads();

  auto* scratch = static_cast<DecodeScratch<kDim>*>(p.scratch);
  ForEachOutputQuad<kDim>(queries, [&](int query, int column) {
    const PartialQuad quad = Merge<kAttentionWarps>(results.warps, kAttentionWarps, query, column);
    if (num_splits == 1) return StoreQuad(quad.Result(), queries.In<kDim>(p.out, query) + column);
    Partial<kDim>& own = scratch->splits[run * max_splits + split];
    StoreQuad(quad.values, &own.values[query][column]);
    if (column != 0) return;
    own.highest[query] = quad.highest;
    own.sum_of_weights[query] = quad.sum_of_weights;
  });

  // Merge the splits.
  if (num_splits == 1 || !ArrivesLast(&scratch->arrivals[run], num_splits, results.is_last)) return;
  ForEachOutputQuad<kDim>(queries, [&](int query, int column) {
    const PartialQuad quad =
        Merge<16>(&scratch->splits[run * max_splits], num_splits, query, column);
    StoreQuad(quad.Result(), queries.In<kDim>(p.out, query) + column);
  });
}

// Enough for two blocks on each multiprocessor, unless no sequence can be long enough to use them.
int MaxSplits(const AttentionParams& p, int num_runs) {
  const int max_keys = std::min(p.window, p.cache.num_entries * kBlockTokens);
  return std::max(1, std::min({CeilDiv(2 * p.num_multiprocessors, num_runs),
                               CeilDiv(max_keys, kMinSplitSteps * kDecodeStepKeys),
                               kMaxSplitBlocks / num_runs, kMaxSplits}));
}

template <typename Element, int kDim>
void LaunchDecode(const AttentionParams& p, Stream stream) {
  constexpr size_t kSharedBytes = DecodeShape<Element, kDim>::kSharedBytes;
  static_assert(sizeof(DecodeResults<kDim>) <= kSharedBytes);
  static_assert(sizeof(DecodeScratch<kDim>) == DecodeScratchBytes(kDim));
  const FastParams params(p, 1, kWarpQueries);
  Launch(DecodeKernel<Element, kDim>, dim3(params.num_runs(), MaxSplits(p, params.num_runs())),
         kAttentionThreads, kSharedBytes, stream, params);
}

// The plain twin: a warp for each query, which takes a page at a time. A lane scores one of its
// keys, and then adds up some columns of its values.

constexpr int kPlainPrefillWarps = 8;

struct PageScores {
  float scores[kBlockTokens];
  float weights[kBlockTokens];
};

template <typename T, typename Element>
LOCKSTEP_DEVICE void AttendPlainly(const AttentionParams& p, int row, int head, PageScores& page) {
  static_assert(kBlockTokens == kWarpSize);
  const int head_dim = p.heads.head_dim;
  const int width = p.cache.row_width;
  const int kv_head = (head + p.heads.first_in_group) / p.heads.group_size;
  const int lane = LaneIndex();
  const RowInput input = p.rows[row];
  const T* query = RowOf<T>(p.qkv, row) + head * head_dim;
  const Range visible =
      input.slot < 0 ? Range{} : VisibleKeys(input.position, input.position, p.window);

  float outputs[kMaxHeadDim / kWarpSize] = {};
  float highest = kNoScore;
  float sum_of_weights = 0;
  for (int first = visible.begin / kBlockTokens * kBlockTokens; first < visible.end;
       first += kBlockTokens) {
    Element* keys = KeyOf<Element>(p.cache, input.slot, kv_head, first);
    const Element* values = keys + kBlockTokens * width;
    const Range seen = {max(visible.begin - first, 0), min(visible.end - first, kBlockTokens)};

    float score = 0;
    if (seen.contains(lane)) {
      for (int i = 0; i < head_dim; ++i) {
        score += ToFloat(query[i]) * ReadKv(p.cache.codes, keys + lane * width, i);
      }
      if constexpr (kIsQuantized<Element>) score *= ScaleOf(keys, first, width)[lane];
    }
    page.scores[lane] = score * p.scale;
    __syncwarp();

    const float previous = highest;
    for (int k = seen.begin; k < seen.end; ++k) highest = fmaxf(highest, page.scores[k]);
    page.weights[lane] = expf(page.scores[lane] - highest);
    __syncwarp();

    const float shrink = expf(previous - highest);
    float sum = 0;
    for (int k = seen.begin; k < seen.end; ++k) sum += page.weights[k];
    sum_of_weights = sum_of_weights * shrink + sum;
#pragma unroll
    for (int i = 0; i < kMaxHeadDim / kWarpSize; ++i) {
      const int column = i * kWarpSize + lane;
      if (column >= head_dim) break;
      float output = 0;
#pragma unroll 4
      for (int k = seen.begin; k < seen.end; ++k) {
        float value = ReadKv(p.cache.codes, values + k * width, column);
        if constexpr (kIsQuantized<Element>) value *= ScaleOf(keys, first, width)[kBlockTokens + k];
        output += page.weights[k] * value;
      }
      outputs[i] = outputs[i] * shrink + output;
    }
  }

#pragma unroll
  for (int i = 0; i < kMaxHeadDim / kWarpSize; ++i) {
    const int column = i * kWarpSize + lane;
    if (column >= head_dim) break;
    Store(input.slot < 0 ? 0 : __fdividef(outputs[i], sum_of_weights),
          RowOf<T>(p.out, row) + head * head_dim + column);
  }
}

template <typename T, typename Element>
__global__ void PlainKernel(const AttentionParams p) {
  const QueryTile tile = p.tiles[blockIdx.x];
  PageScores& page = (&SharedMemory<PageScores>())[WarpIndex()];
  for (int i = WarpIndex(); i < tile.num_rows; i += NumThreads() / kWarpSize) {
    AttendPlainly<T, Element>(p, tile.first_row + i, static_cast<int>(blockIdx.y), page);
  }
}

void LaunchPlain(const AttentionParams& p, int num_warps, Stream stream) {
  VisitKvElement(p.dtype, p.cache, [&]<typename T, typename Element>(T, Element) {
    Launch(PlainKernel<T, Element>, dim3(p.num_tiles, p.heads.num_heads), num_warps * kWarpSize,
           num_warps * sizeof(PageScores), stream, p);
  });
}

// Calls launch<Element, kDim>() for the cache's elements and the size of its heads.
template <typename Launcher>
void VisitFastShape(const AttentionParams& p, Launcher launch) {
  const auto visit = [&]<typename Element>(Element) {
    if (p.heads.head_dim == 64) return launch.template operator()<Element, 64>();
    if (p.heads.head_dim == 128) return launch.template operator()<Element, 128>();
    launch.template operator()<Element, 256>();
  };
  if (p.cache.codes != Codes::kNone) return visit(KvByte{});
  visit(BFloat16{});
}

bool IsFast(Variant variant, const AttentionParams& p) {
  return variant == Variant::kFast && HasFastAttention(p.dtype, p.heads.head_dim);
}

}  // namespace

void AttendPrefill(Variant variant, const AttentionParams& params, Stream stream) {
  if (params.num_tiles == 0) return;
  if (!IsFast(variant, params)) return LaunchPlain(params, kPlainPrefillWarps, stream);
  VisitFastShape(
      params, [&]<typename Element, int kDim>() { LaunchPrefill<Element, kDim>(params, stream); });
}

void AttendDecode(Variant variant, const AttentionParams& params, Stream stream) {
  if (params.num_tiles == 0) return;
  if (!IsFast(variant, params)) return LaunchPlain(params, 1, stream);
  VisitFastShape(
      params, [&]<typename Element, int kDim>() { LaunchDecode<Element, kDim>(params, stream); });
}

}  // namespace lockstep::cuda
