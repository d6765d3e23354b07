#include <algorithm>

#include "kernels/cuda/common.h"
#include "kernels/cuda/fp8.h"
#include "kernels/cuda/matmul_output.h"
#include "kernels/cuda/quantized.h"

namespace lockstep::cuda {
namespace {

constexpr int kRoundThreads = 512;
constexpr int kFinishThreads = 128;
constexpr int kFinishTokens = 4;  // Share a thread, and so the loads of its rows' scales.

struct RoundParams {
  Matrix input;
  int depth;
  Fp8Input out;
};

// Magnitudes are in the order of their bits, with NaN last.
LOCKSTEP_DEVICE unsigned LargerMagnitude(unsigned bits, uint32_t pair) {
  return max(bits, max(pair << 16 & 0x7fff0000U, pair & 0x7fff0000U));
}

LOCKSTEP_DEVICE uint32_t PairToFp8(uint32_t pair, float inverse_scale) {
  return FloatToFp8(__uint_as_float(pair << 16) * inverse_scale) |
         FloatToFp8(__uint_as_float(pair & 0xffff0000) * inverse_scale) << 8;
}

// A block for each token.
__global__ void __launch_bounds__(kRoundThreads) RoundKernel(const RoundParams p) {
  const int token = static_cast<int>(blockIdx.x);
  const auto* octets = reinterpret_cast<const uint4*>(RowOf<BFloat16>(p.input, token));
  const int num_octets = p.depth / kOctetColumns;

  unsigned largest = __float_as_uint(0x1p-100F);  // Keeps the scale's inverse finite.
#pragma unroll 4
  for (int i = ThreadIndex(); i < num_octets; i += NumThreads()) {
    const uint4 pairs = __ldg(octets + i);
    largest = LargerMagnitude(LargerMagnitude(largest, pairs.x), pairs.y);
    largest = LargerMagnitude(LargerMagnitude(largest, pairs.z), pairs.w);
  }
  auto& of_warp = SharedMemory<unsigned[kWarpSize]>();
  largest = __reduce_max_sync(kWholeWarp, largest);
  if (LaneIndex() == 0) of_warp[WarpIndex()] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kWholeWarp,
                              LaneIndex() < NumThreads() / kWarpSize ? of_warp[LaneIndex()] : 0U);

  if (ThreadIndex() == 0) p.out.scales[token] = __uint_as_float(largest) / kLargestFp8;
  const float inverse = kLargestFp8 / __uint_as_float(largest);
  auto* codes = reinterpret_cast<uint2*>(p.out.codes + int64_t{token} * p.depth);
  for (int i = ThreadIndex(); i < num_octets; i += NumThreads()) {
    const uint4 pairs = __ldg(octets + i);
    codes[i] = {PairToFp8(pairs.x, inverse) | PairToFp8(pairs.y, inverse) << 16,
                PairToFp8(pairs.z, inverse) | PairToFp8(pairs.w, inverse) << 16};
  }
}

struct FinishParams : QuantizedProduct {
  Matrix gates;
  const float* token_scales;
};

// Of the four rows from `first` on.
LOCKSTEP_DEVICE Quad RowScales(const QuantizedMatrix& matrix, int first) {
  const auto gather = [&](const auto* scales, auto to_float) {
    const auto scale = [&](int i) { return to_float(scales[matrix.GroupIndex(first + i, 0)]); };
    return Quad{scale(0), scale(1), scale(2), scale(3)};
  };
  const auto* halves = reinterpret_cast<const uint16_t*>(matrix.scales);
  switch (matrix.format.scale_dtype) {
    case DType::kBFloat16:
      return gather(halves, [](uint16_t bits) { return BFloat16ToFloat(bits); });
    case DType::kFloat16:
      return gather(halves, [](uint16_t bits) { return Float16ToFloat(bits); });
    default:
      return gather(reinterpret_cast<const float*>(matrix.scales), [](float x) { return x; });
  }
}

template <typename T>
__global__ void FinishKernel(const FinishParams params) {
  const MatMulParams& p = params.product;
  const int first_token = static_cast<int>(blockIdx.x) * kFinishTokens;
  const int first = (static_cast<int>(blockIdx.y) * kFinishThreads + ThreadIndex()) * 4;
  if (first >= p.num_outputs) return;

  // Every load comes before the first store, which the compiler would not move one past.
  Quad values[kFinishTokens];
  Quad gates[kFinishTokens] = {};
  float token_scales[kFinishTokens];
#pragma unroll
  for (int t = 0; t < kFinishTokens; ++t) {
    const int token = min(first_token + t, p.num_tokens - 1);
    token_scales[t] = params.token_scales[token];
    values[t] = LoadQuad(RowOf<T>(p.out, token) + first);
    if (p.gate) gates[t] = LoadQuad(RowOf<T>(params.gates, token) + first);
  }
  const Quad value_scales = RowScales(params.weight, first);
  const Quad gate_scales = p.gate ? RowScales(params.gate, first) : Quad{};
#pragma unroll
  for (int t = 0; t < kFinishTokens; ++t) {
    if (first_token + t >= p.num_tokens) break;
    FinishOutputs(p, first_token + t, first, values[t] * value_scales * token_scales[t],
                  gates[t] * gate_scales * token_scales[t]);
  }
}

}  // namespace

void RoundInputToFp8(const MatMulParams& product, Fp8Input out, Stream stream) {
  const int num_threads =
      std::min(RoundUp(product.depth / kOctetColumns, kWarpSize), kRoundThreads);
  Launch(RoundKernel, product.num_tokens, num_threads, sizeof(unsigned[kWarpSize]), stream,
         RoundParams{product.input, product.depth, out});
}

void FinishFp8MatMul(const MatMulParams& product, Matrix gates, const float* token_scales,
                     Stream stream) {
  const dim3 grid(CeilDiv(product.num_tokens, kFinishTokens),
                  CeilDiv(product.num_outputs, 4 * kFinishThreads));
  const FinishParams params = {QuantizedProduct::Of(product), gates, token_scales};
  VisitElement(product.out_dtype, [&]<typename T>(T) {
    Launch(FinishKernel<T>, grid, kFinishThreads, 0, stream, params);
  });
}

}  // namespace lockstep::cuda
