#include <algorithm>

#include "kernels/cuda/common.h"
#include "kernels/cuda/kv_cache.h"
#include "kernels/cuda/rows.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxThreads = 1024;

// A thread for each quad of a row, as far as a block goes.
int ThreadsForRow(int width) { return std::min(RoundUp(width / 4, kWarpSize), kMaxThreads); }

template <typename Visit>
LOCKSTEP_DEVICE void ForEachQuad(int width, Visit visit) {
  for (int column = 4 * ThreadIndex(); column < width; column += 4 * NumThreads()) visit(column);
}

LOCKSTEP_DEVICE float SumOfSquares(Quad q) { return q.x * q.x + q.y * q.y + q.z * q.z + q.w * q.w; }

// An overflow must reach the logits as a NaN, not be divided away into zeros.
LOCKSTEP_DEVICE float InverseRms(float squares, int size, float epsilon) {
  return rsqrtf(__fdividef(squares, static_cast<float>(size)) + epsilon) + squares * 0;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) EmbedKernel(const EmbedParams p) {
  const int row = static_cast<int>(blockIdx.x);
  const RowInput input = p.rows[row];
  const TokenId token = input.slot < 0 ? -1 : *p.history.At(input.slot, input.position);
  ForEachQuad(p.out.stride, [&](int column) {
    Quad values = {};
    if (p.vocab.contains(token))
      values = LoadQuad(RowOf<T>(p.table, token - p.vocab.begin) + column);
    StoreQuad(values * p.scale, RowOf<T>(p.out, row) + column);
  });
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) EmbedPositionsKernel(const EmbedPositionsParams p) {
  const int row = static_cast<int>(blockIdx.x);
  const T* embedding = RowOf<T>(p.table, p.rows[row].position);
  ForEachQuad(p.out.stride, [&](int column) {
    StoreQuad(LoadQuad(embedding + column), RowOf<float>(p.out, row) + column);
  });
}

struct NormSums {
  float post[kWarpSize];
  float mean[kWarpSize];
  float next[kWarpSize];
};

// The quad at `column` less `mean`. Padding, from `size` on, stays zero.
LOCKSTEP_DEVICE Quad Centered(const float* row, int column, int size, float mean) {
  const auto shift = [&](int i) { return column + i < size ? -mean : 0; };
  return LoadQuad(row + column) + Quad{shift(0), shift(1), shift(2), shift(3)};
}

// A thread reads back only what it wrote itself.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads) AddNormKernel(const AddNormParams p) {
  auto& shared = SharedMemory<NormSums>();
  const int row = static_cast<int>(blockIdx.x);
  const int width = p.residual.stride;
  const T* addend = RowOf<T>(p.addend, row);
  float* residual = RowOf<float>(p.residual, row);

  if (p.mark && row == 0 && ThreadIndex() == 0) *p.mark = p.mark_value;

  float post_scale = 1;
  if (p.post_norm) {
    float squares = 0;
    ForEachQuad(width, [&](int column) { squares += SumOfSquares(LoadQuad(addend + column)); });
    post_scale = InverseRms(BlockSum(squares, shared.post), p.size, p.epsilon);
  }

  float total = 0;
  float squares = 0;
  ForEachQuad(width, [&](int column) {
    Quad sum = LoadQuad(addend + column);
    if (p.post_norm) sum = sum * post_scale * LoadQuad(p.post_norm + column);
    if (!p.starts_residual) sum = sum + LoadQuad(residual + column);
    StoreQuad(sum, residual + column);
    total += sum.x + sum.y + sum.z + sum.w;
    squares += SumOfSquares(sum);
  });

  // The mean comes off before the squares are taken, or a large one would cancel their digits.
  float mean = 0;
  if (p.next_bias) {
    mean = __fdividef(BlockSum(total, shared.mean), static_cast<float>(p.size));
    squares = 0;
    ForEachQuad(width, [&](int column) {
      squares += SumOfSquares(Centered(residual, column, p.size, mean));
    });
  }

  const float scale = InverseRms(BlockSum(squares, shared.next), p.size, p.epsilon);
  ForEachQuad(width, [&](int column) {
    Quad normed = Centered(residual, column, p.size, mean);
    if (p.next_norm) normed = normed * scale * LoadQuad(p.next_norm + column);
    if (p.next_bias) normed = normed + LoadQuad(p.next_bias + column);
    StoreQuad(normed, RowOf<T>(p.normed, row) + column);
    if (p.replaces_residual) StoreQuad(normed, residual + column);
  });
}

// The angle is an fp32 product, as in the reference. Whole turns are taken off in double precision,
// because sincosf needs a stack for large arguments.
LOCKSTEP_DEVICE void SineAndCosine(float angle, float& sine, float& cosine) {
  constexpr double kTurnsPerRadian = 0.15915494309189535;
  const double turns = angle * kTurnsPerRadian;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
}

// One head, by a whole warp, as in the next two functions.
template <typename T, typename Out>
LOCKSTEP_DEVICE void Rotate(const RotateParams& p, const T* source, const float* norm, int position,
                            Out* target) {
  const int half = p.heads.head_dim / 2;
  float scale = p.rope_scale;
  if (norm) {
    float squares = 0;
    for (int i = LaneIndex(); i < half; i += kWarpSize) {
      squares += SumOfSquares({ToFloat(source[i]), ToFloat(source[half + i]), 0, 0});
    }
    scale *= InverseRms(WarpSum(squares), p.heads.head_dim, p.epsilon);
  }

  for (int i = LaneIndex(); i < half; i += kWarpSize) {
    const float first = ToFloat(source[i]) * (norm ? scale * norm[i] : scale);
    const float second = ToFloat(source[half + i]) * (norm ? scale * norm[half + i] : scale);
    float sine;
    float cosine;
    SineAndCosine(static_cast<float>(position) * p.frequencies[i], sine, cosine);
    Store(first * cosine - second * sine, target + i);
    Store(second * cosine + first * sine, target + half + i);
  }
}

// In shared memory. The stages go back and forth between its rows.
using MixingRows = float[2][kMaxHeadDim];

// Mixes the first row, and returns the one that has the result.
LOCKSTEP_DEVICE const float* MixChannels(int head_dim, MixingRows& rows) {
  const int num_stages = NumMixingStages(head_dim);
  __syncwarp();
  for (int stage = 0; stage < num_stages; ++stage) {
    for (int pair = LaneIndex(); pair < head_dim / 2; pair += kWarpSize) {
      MixPair(rows[stage % 2], pair, head_dim / 2, rows[1 - stage % 2]);
    }
    __syncwarp();
  }
  return rows[num_stages % 2];
}

template <typename T>
LOCKSTEP_DEVICE void Quantize(Codes codes, const T* x, int head_dim, KvByte* out,
                              float* out_scale) {
  uint32_t greatest = 0;
  for (int i = LaneIndex(); i < head_dim; i += kWarpSize) {
    greatest = max(greatest, MagnitudeBits(ToFloat(x[i])));
  }
  const float scale = KvScale(codes, __reduce_max_sync(kWholeWarp, greatest));
  if (LaneIndex() == 0) *out_scale = scale;
  for (int i = LaneIndex(); i < head_dim; i += kWarpSize) {
    out[KvCodeIndex(i)] = ToKvByte(codes, __fdividef(ToFloat(x[i]), scale));
  }
}

// A warp for each query head and each KV head of a row.
constexpr int kRotateWarps = 4;

template <typename T, typename Element>
__global__ void RotateKernel(const RotateParams p) {
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * kRotateWarps + WarpIndex();
  const int kv_head = head - p.heads.num_heads;
  const RowInput input = p.rows[row];
  if (input.slot < 0 || kv_head >= p.heads.num_kv_heads) return;

  const int head_dim = p.heads.head_dim;
  T* qkv = RowOf<T>(p.qkv, row);
  const bool is_query = kv_head < 0;
  T* source = is_query ? qkv + head * head_dim : qkv + p.heads.first_key() + kv_head * head_dim;
  const float* norm = is_query ? p.query_norm : p.key_norm;
  Element* key = is_query ? nullptr : KeyOf<Element>(p.cache, input.slot, kv_head, input.position);
  const int to_value = kBlockTokens * p.cache.row_width;
  const T* value = qkv + (p.heads.first_value() + kv_head * head_dim);

  if constexpr (kIsQuantized<Element>) {
    MixingRows& rows = (&SharedMemory<MixingRows>())[WarpIndex()];
    Rotate(p, source, norm, input.position, rows[0]);
    const float* mixed = MixChannels(head_dim, rows);
    if (is_query) {
      for (int i = LaneIndex(); i < head_dim; i += kWarpSize) Store(mixed[i], source + i);
      return;
    }
    float* scale = ScaleOf(key, input.position, p.cache.row_width);
    Quantize(p.cache.codes, mixed, head_dim, key, scale);
    Quantize(p.cache.codes, value, head_dim, key + to_value, scale + kBlockTokens);
  } else {
    Rotate(p, source, norm, input.position, is_query ? source : key);
    if (is_query) return;
    for (int i = LaneIndex(); i < head_dim; i += kWarpSize) key[to_value + i] = value[i];
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) GatherKernel(const GatherParams p) {
  const int index = static_cast<int>(blockIdx.x);
  const T* source = RowOf<T>(p.in, p.readouts[index].row);
  ForEachQuad(p.in.stride, [&](int column) {
    StoreQuad(LoadQuad(source + column), RowOf<T>(p.out, index) + column);
  });
}

}  // namespace

void Embed(const EmbedParams& params, Stream stream) {
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(EmbedKernel<T>, params.num_rows, ThreadsForRow(params.out.stride), 0, stream, params);
  });
}

void EmbedPositions(const EmbedPositionsParams& params, Stream stream) {
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(EmbedPositionsKernel<T>, params.num_rows, ThreadsForRow(params.out.stride), 0, stream,
           params);
  });
}

void AddNorm(const AddNormParams& params, Stream stream) {
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(AddNormKernel<T>, params.num_rows, ThreadsForRow(params.residual.stride),
           sizeof(NormSums), stream, params);
  });
}

void RotateAndCache(const RotateParams& params, Stream stream) {
  const int num_warps = params.heads.num_heads + params.heads.num_kv_heads;
  VisitKvElement(params.dtype, params.cache, [&]<typename T, typename Element>(T, Element) {
    Launch(RotateKernel<T, Element>, dim3(params.num_rows, CeilDiv(num_warps, kRotateWarps)),
           kRotateWarps * kWarpSize, kIsQuantized<Element> ? kRotateWarps * sizeof(MixingRows) : 0,
           stream, params);
  });
}

void GatherRows(const GatherParams& params, Stream stream) {
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(GatherKernel<T>, params.num_readouts, ThreadsForRow(params.in.stride), 0, stream,
           params);
  });
}

}  // namespace lockstep::cuda
