// Our own matmuls: one for batches so small that reading the weights is all that counts, and one
// whose results do not depend on the batch; and what finishes a product of cuBLASLt's.
#pragma once

#include <array>
#include <optional>

#include "kernels/activation.h"
#include "kernels/cuda/kernels.h"
#include "kernels/quantization.h"

namespace lockstep::cuda {

inline constexpr int kMaxSkinnyTokens = 16;

// out = activation(value), where value = input * weight^T + bias; or, with a gate,
// activation(input * gate^T + gate_bias) * value.
struct MatMulParams {
  DType dtype;
  Matrix input;
  int num_tokens;
  int num_outputs;  // Padded, as is the depth.
  int depth;

  const void* weight;  // [num_outputs][depth]
  const float* bias = nullptr;
  const void* gate = nullptr;
  const float* gate_bias = nullptr;
  Activation activation = Activation::kNone;
  Quantization quantization = {};  // Of both matrices. If they have one, see quantized.h.

  Matrix out;
  DType out_dtype;  // `dtype`, or fp32.
};

// The bf16 weights that a block loads at once. kSmall is 16 rows of 1,024 columns; kDeep has twice
// the columns, for up to 8 tokens; kWide has twice the rows. Every tile gives the same bits.
enum class SkinnyTile : uint8_t { kSmall, kDeep, kWide };
inline constexpr std::array kSkinnyTiles = {SkinnyTile::kSmall, SkinnyTile::kDeep,
                                            SkinnyTile::kWide};

// What a launch that splits the depth among blocks may have: groups of such blocks, and their sums.
inline constexpr int kMaxSplitProducts = 256;
inline constexpr int kMaxSplitSums = 256 << 10;
inline constexpr int64_t kSplitScratchBytes = int64_t{kMaxSplitProducts + kMaxSplitSums} * 4;

// How a small batch's product suits the device.
struct SkinnyOptions {
  int num_multiprocessors = 0;
  // Lets a matrix with too few rows to fill them split its depth, which changes the order of its
  // sums. It has kSplitScratchBytes, which are zero before the first launch.
  void* scratch = nullptr;
  std::optional<SkinnyTile> tile;  // In place of the usual one.
  bool starts_early = false;       // See Launch in device.h.
};

// At most kMaxSkinnyTokens. Only bf16 has a fast variant.
void SkinnyMatMul(Variant variant, const MatMulParams& params, const SkinnyOptions& options,
                  Stream stream);

// A guess at the fastest.
SkinnyTile UsualTile(const MatMulParams& params, const SkinnyOptions& options);

// Any number of tokens. With one variant and one kind of GPU, an output's bits depend only on its
// token's input, its own weights and biases, and the activation: not on how many tokens or outputs
// there are, on its place among them, or on `num_multiprocessors`.
void InvariantMatMul(Variant variant, const MatMulParams& params, int num_multiprocessors,
                     Stream stream);

// Applies the biases, the activation and the gate in place, given the bare products: the weight's
// in `params.out`, and the gate's, if any, in `gates`. Both are of `params.out_dtype`.
void FinishMatMul(const MatMulParams& params, Matrix gates, Stream stream);

}  // namespace lockstep::cuda
