#include "kernels/cuda/common.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/matmul_order.h"
#include "kernels/cuda/matmul_output.h"
#include "kernels/cuda/matmul_tiled.h"
#include "kernels/cuda/skinny.h"

namespace lockstep::cuda {
namespace {

using LargeBlock = BlockShape<4, 128>;
using SmallBlock = BlockShape<2, 64>;

// bf16 weights for the tiled kernel.
class FloatStrip {
 public:
  struct Params {
    MatMulParams product;
  };
  using Stage = StagedRows<kStripRows>;

  static constexpr int NumChains(const MatMulParams& /*p*/) { return kNumChains; }

  LOCKSTEP_DEVICE FloatStrip(const Params& params, bool on_gate, int strip)
      : depth_(params.product.depth),
        rows_(static_cast<const BFloat16*>(on_gate ? params.product.gate : params.product.weight) +
              int64_t{strip} * kStripRows * depth_) {}

  LOCKSTEP_DEVICE void Fetch(int slice, int half, Stage& stage) const {
    const int row = half * kTileOutputs;
    const int column = slice * kSliceColumns;
    stage.Fetch<kWarpSize, kTileOutputs>(row, rows_ + (row * depth_ + column), depth_, kTileOutputs,
                                         depth_ - column);
  }

  template <typename InputOfTile, int kTokenTiles>
  LOCKSTEP_DEVICE void Add(const Stage& stage, int s, InputOfTile input_of,
                           float (&sums)[2][kTokenTiles][4]) const {
    // An mma wants two rows' words in alternate registers. ptxas would move them there anew for
    // each one, at three times the instructions, unless they are results: so add a zero that it
    // cannot foresee.
    const uint32_t zero = depth_ & (kSliceColumns - 1);
    uint4 rows[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const uint4 words = stage.Load(8 * r, s);
      rows[r] = {words.x + zero, words.y + zero, words.z + zero, words.w + zero};
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const uint4 input = input_of(t);
      AddSlice(rows[0], rows[1], input, sums[0][t]);
      AddSlice(rows[2], rows[3], input, sums[1][t]);
    }
  }

 private:
  const int depth_;
  const BFloat16* const rows_;
};

// The plain twin: a thread for each output of each token.
template <typename T>
LOCKSTEP_DEVICE float Dot(const T* a, const T* b, int size) {
  Quad sums = {};
  for (int i = 0; i < size; i += 4) sums = sums + LoadQuad(a + i) * LoadQuad(b + i);
  return sums.x + sums.y + sums.z + sums.w;
}

template <typename T>
__global__ void PlainKernel(const MatMulParams p) {
  const int output = static_cast<int>(blockIdx.y) * kPadding + ThreadIndex();
  const int token = static_cast<int>(blockIdx.x);
  const T* input = RowOf<T>(p.input, token);
  const int64_t row = int64_t{output} * p.depth;
  FinishOutput(p, token, output, Dot(input, static_cast<const T*>(p.weight) + row, p.depth),
               p.gate ? Dot(input, static_cast<const T*>(p.gate) + row, p.depth) : 0);
}

bool NeedsPlain(Variant variant, const MatMulParams& params) {
  return variant == Variant::kPlain || params.dtype != DType::kBFloat16;
}

void LaunchPlain(const MatMulParams& params, Stream stream) {
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(PlainKernel<T>, dim3(params.num_tokens, params.num_outputs / kPadding), kPadding, 0,
           stream, params);
  });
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
  FinishOutputs(p, token, first, LoadQuad(RowOf<T>(p.out, token) + first),
                p.gate ? LoadQuad(RowOf<T>(params.gates, token) + first) : Quad{});
}

}  // namespace

void SkinnyMatMul(Variant variant, const MatMulParams& params, const SkinnyOptions& options,
                  Stream stream) {
  if (NeedsPlain(variant, params)) return LaunchPlain(params, stream);
  FastSkinnyMatMul(params, options, stream);
}

void InvariantMatMul(Variant variant, const MatMulParams& params, int num_multiprocessors,
                     Stream stream) {
  if (NeedsPlain(variant, params)) return LaunchPlain(params, stream);
  if (params.num_tokens <= kMaxSkinnyTokens) {
    return FastSkinnyMatMul(params, {num_multiprocessors}, stream);
  }
  // Large blocks move half as many bytes for their work, which pays if they fill half the device.
  const dim3 grid = LargeBlock::Grid(params);
  if (params.num_tokens > SmallBlock::kTokens &&
      2 * static_cast<int>(grid.x * grid.y) >= num_multiprocessors) {
    return LaunchTiled<FloatStrip, LargeBlock>({params}, stream);
  }
  LaunchTiled<FloatStrip, SmallBlock>({params}, stream);
}

void FinishMatMul(const MatMulParams& params, Matrix gates, Stream stream) {
  constexpr int kThreads = 128;
  VisitElement(params.out_dtype, [&]<typename T>(T) {
    Launch(FinishKernel<T>, dim3(params.num_tokens, CeilDiv(params.num_outputs, 4 * kThreads)),
           kThreads, 0, stream, FinishParams{params, gates});
  });
}

}  // namespace lockstep::cuda
