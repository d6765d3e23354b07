#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_fast.h"
#include "kernels/cuda/attention_loop.h"
#include "kernels/cuda/common.h"
#include "kernels/cuda/kv_cache.h"

namespace lockstep::cuda {
namespace {

// The plain twin: a warp for each query, which takes a page at a time. A lane scores one of its
// keys, and then adds up some columns of its values. It is always deterministic.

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

bool IsFast(Variant variant, const AttentionParams& p) {
  return variant == Variant::kFast && HasFastAttention(p.dtype, p.heads.head_dim);
}

}  // namespace

void AttendPrefill(Variant variant, const AttentionParams& params, Stream stream) {
  if (params.num_tiles == 0) return;
  if (!IsFast(variant, params)) return LaunchPlain(params, kPlainPrefillWarps, stream);
  FastPrefill(params, stream);
}

void AttendDecode(Variant variant, const AttentionParams& params, Stream stream) {
  if (params.num_tiles == 0) return;
  if (!IsFast(variant, params)) return LaunchPlain(params, 1, stream);
  if (params.deterministic) return FastDeterministicDecode(params, stream);
  FastDecode(params, nullptr, stream);
}

void RotateAndAttendDecode(Variant variant, const RotateParams& rotation,
                           const AttentionParams& params, Stream stream) {
  if (!IsFast(variant, params) || params.deterministic) {
    RotateAndCache(rotation, stream);
    return AttendDecode(variant, params, stream);
  }
  FastDecode(params, &rotation, stream);
}

}  // namespace lockstep::cuda
