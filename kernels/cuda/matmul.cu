#include "kernels/cuda/common.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/matmul_output.h"

namespace lockstep::cuda {
namespace {

// The fast kernel. Weights go from memory straight into the A operand of the tensor cores, and
// tokens are B. An mma sums over its 16 columns in any order, so long as A and B agree; each thread
// therefore loads 16 contiguous bytes of both, and nothing passes through shared memory on the way.
// A block takes one or two tiles of 16 outputs, and its warps take turns along the depth.

constexpr int kSkinnyWarps = 8;
constexpr int kTileOutputs = 16;
constexpr int kTileTokens = 8;
constexpr int kSliceColumns = 32;  // Four threads' 16 bytes: two mma's worth.

template <int kWeightTiles, int kTokenTiles>
struct WarpSums {
  float sums[kSkinnyWarps][kWeightTiles][kTokenTiles * kTileTokens][kTileOutputs];
};

// With a gate, the second tile is the gate's rows for the first tile's outputs.
template <int kWeightTiles, int kTokenTiles, bool kGated>
__global__ void __launch_bounds__(kSkinnyWarps* kWarpSize, 2) SkinnyKernel(const MatMulParams p) {
  static_assert(!kGated || kWeightTiles == 2);
  constexpr int kBlockOutputs = kGated ? kTileOutputs : kWeightTiles * kTileOutputs;
  const int first_output = static_cast<int>(blockIdx.x) * kBlockOutputs;
  const int group = LaneIndex() / 4;
  const int own_column = LaneIndex() % 4 * 8;

  const BFloat16* weights[kWeightTiles];
#pragma unroll
  for (int w = 0; w < kWeightTiles; ++w) {
    const int row = first_output + group + (kGated ? 0 : w * kTileOutputs);
    weights[w] = static_cast<const BFloat16*>(kGated && w == 1 ? p.gate : p.weight) +
                 int64_t{row} * p.depth + own_column;
  }

  // Multiply: issue every load of a turn before the first is used.
  float sums[kWeightTiles][kTokenTiles][4] = {};
  constexpr int kSlicesInFlight = kTokenTiles == 1 ? 4 : 3;  // What the registers hold.
  constexpr int kTurnColumns = kSlicesInFlight * kSliceColumns;
  for (int turn = WarpIndex() * kTurnColumns; turn < p.depth; turn += kSkinnyWarps * kTurnColumns) {
    uint4 upper[kSlicesInFlight][kWeightTiles] = {};
    uint4 lower[kSlicesInFlight][kWeightTiles] = {};
    uint4 inputs[kSlicesInFlight][kTokenTiles] = {};
#pragma unroll
    for (int s = 0; s < kSlicesInFlight; ++s) {
      const int column = turn + s * kSliceColumns;
      if (column >= p.depth) break;
#pragma unroll
      for (int w = 0; w < kWeightTiles; ++w) {
        upper[s][w] = LoadStreaming(weights[w] + column);
        lower[s][w] = LoadStreaming(weights[w] + column + 8 * p.depth);
      }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const int token = t * kTileTokens + group;
        if (token >= p.num_tokens) continue;
        inputs[s][t] =
            *reinterpret_cast<const uint4*>(RowOf<BFloat16>(p.input, token) + column + own_column);
      }
    }
#pragma unroll
    for (int s = 0; s < kSlicesInFlight; ++s) {
#pragma unroll
      for (int w = 0; w < kWeightTiles; ++w) {
        const uint32_t first[4] = {upper[s][w].x, lower[s][w].x, upper[s][w].y, lower[s][w].y};
        const uint32_t second[4] = {upper[s][w].z, lower[s][w].z, upper[s][w].w, lower[s][w].w};
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          Mma(sums[w][t], first, inputs[s][t].x, inputs[s][t].y);
          Mma(sums[w][t], second, inputs[s][t].z, inputs[s][t].w);
        }
      }
    }
  }

  // Reduce: add the warps' sums, in a fixed order.
  auto& shared = SharedMemory<WarpSums<kWeightTiles, kTokenTiles>>();
#pragma unroll
  for (int w = 0; w < kWeightTiles; ++w) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = t * kTileTokens + LaneIndex() % 4 * 2 + i % 2;
        shared.sums[WarpIndex()][w][token][group + i / 2 * 8] = sums[w][t][i];
      }
    }
  }
  __syncthreads();

  const int token = ThreadIndex() / kTileOutputs;
  const int output = ThreadIndex() % kTileOutputs;
  if (token >= p.num_tokens) return;
  float totals[kWeightTiles] = {};
#pragma unroll
  for (int w = 0; w < kWeightTiles; ++w) {
#pragma unroll
    for (int warp = 0; warp < kSkinnyWarps; ++warp)
      totals[w] += shared.sums[warp][w][token][output];
    if (!kGated) FinishOutput(p, token, first_output + w * kTileOutputs + output, totals[w], 0);
  }
  if (kGated) FinishOutput(p, token, first_output + output, totals[0], totals[kWeightTiles - 1]);
}

template <int kWeightTiles, int kTokenTiles, bool kGated>
void LaunchSkinny(const MatMulParams& params, Stream stream) {
  static_assert(kSkinnyWarps * kWarpSize >= kMaxSkinnyTokens * kTileOutputs);
  Launch(SkinnyKernel<kWeightTiles, kTokenTiles, kGated>,
         params.num_outputs / (kGated ? kTileOutputs : kWeightTiles * kTileOutputs),
         kSkinnyWarps * kWarpSize, sizeof(WarpSums<kWeightTiles, kTokenTiles>), stream, params);
}

// The plain twin: a thread for each output of each token.
template <typename T>
LOCKSTEP_DEVICE float Dot(const T* a, const T* b, int size) {
  Quad sums = {};
  for (int i = 0; i < size; i += 4) sums = sums + LoadQuad(a + i) * LoadQuad(b + i);
  return sums.x + sums.y + sums.z + sums.w;
}

template <typename T>
__global__ void PlainKernel(const MatMulParams p) {
  const int output = static_cast<int>(blockIdx.x) * kPadding + ThreadIndex();
  const int token = static_cast<int>(blockIdx.y);
  const T* input = RowOf<T>(p.input, token);
  const int64_t row = int64_t{output} * p.depth;
  FinishOutput(p, token, output, Dot(input, static_cast<const T*>(p.weight) + row, p.depth),
               p.gate ? Dot(input, static_cast<const T*>(p.gate) + row, p.depth) : 0);
}

struct FinishParams {
  MatMulParams product;
  Matrix gates;
};

template <typename T>
__global__ void FinishKernel(const FinishParams params) {
  const MatMulParams& p = params.product;
  const int token = static_cast<int>(blockIdx.x);
  const int first = (static_cast<int>(blockIdx.y) * NumThreads() + ThreadIndex()) * 4;
  if (first >= p.num_outputs) return;
  T* out = RowOf<T>(p.out, token) + first;
  Quad values = LoadQuad(out);
  if (p.bias) values = values + LoadQuad(p.bias + first);
  if (p.gate) {
    Quad gates = LoadQuad(RowOf<T>(params.gates, token) + first);
    if (p.gate_bias) gates = gates + LoadQuad(p.gate_bias + first);
    values = values * Activate(p.activation, gates);
  } else {
    values = Activate(p.activation, values);
  }
  StoreQuad(values, out);
}

}  // namespace

void SkinnyMatMul(Variant variant, const MatMulParams& params, Stream stream) {
  if (variant == Variant::kPlain || params.dtype != DType::kBFloat16) {
    return VisitElement(params.dtype, [&]<typename T>(T) {
      Launch(PlainKernel<T>, dim3(params.num_outputs / kPadding, params.num_tokens), kPadding, 0,
             stream, params);
    });
  }
  // Every block reads all the input, so with more of it a block takes more outputs.
  if (params.num_tokens <= kTileTokens) {
    (params.gate ? LaunchSkinny<2, 1, true> : LaunchSkinny<1, 1, false>)(params, stream);
  } else {
    (params.gate ? LaunchSkinny<2, 2, true> : LaunchSkinny<2, 2, false>)(params, stream);
  }
}

void FinishMatMul(const MatMulParams& params, Matrix gates, Stream stream) {
  constexpr int kThreads = 128;
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(FinishKernel<T>, dim3(params.num_tokens, CeilDiv(params.num_outputs, 4 * kThreads)),
           kThreads, 0, stream, FinishParams{params, gates});
  });
}

}  // namespace lockstep::cuda
