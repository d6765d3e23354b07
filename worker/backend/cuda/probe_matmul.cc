#include <cmath>
#include <limits>

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/quantized.h"
#include "kernels/random.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/probe_values.h"
#include "worker/backend/cuda/probes.h"

namespace lockstep::cuda {
namespace {

// One strip as the GPU holds it, with weights below 1/8.
std::vector<std::byte> RandomStrip(uint64_t key, const Quantization& format, int depth) {
  const int num_codes = 1 << format.bits();
  const int code_exponent = format.is_integer()           ? format.bits()
                            : format.codes == Codes::kFp8 ? 9
                                                          : 0;
  uint64_t num_draws = 0;
  const auto draw = [&](int count) { return static_cast<int>(SplitMix(key, num_draws++) % count); };
  QuantizedRows rows;
  rows.Resize(kStripRows, depth, format.NumGroups(depth));
  for (int row = 0; row < kStripRows; ++row) {
    for (uint8_t& code : rows.codes(row)) code = draw(num_codes);
    for (uint8_t& zero : rows.zeros(row)) zero = draw(num_codes);
    // Five bits and a power of two, which every type of scale holds.
    for (float& scale : rows.scales(row)) {
      scale = std::ldexp(static_cast<float>(1 + draw(31)), -8 - code_exponent);
    }
  }
  std::vector<std::byte> bytes(MatrixBytes(DType::kBFloat16, format, kStripRows, depth));
  PackQuantizedRows(
      rows, QuantizedMatrix::Of({bytes.data(), DType::kBFloat16, kStripRows, depth, format}), 0);
  return bytes;
}

constexpr int kOutputs = kStripRows;

// Has `multiply` take the first of some random tokens through `matrices`.
std::vector<float> Product(MatMulParams matrices, int num_tokens, auto multiply) {
  const DeviceArray input(RandomBFloat16(1, num_tokens * matrices.depth, 1));
  const DeviceArray out(std::vector<float>(size_t{kOutputs} * num_tokens));
  matrices.dtype = DType::kBFloat16;
  matrices.input = {input.data(), matrices.depth};
  matrices.num_tokens = num_tokens;
  matrices.num_outputs = kOutputs;
  if (matrices.gate) matrices.activation = Activation::kSilu;
  matrices.out = {out.data(), kOutputs};
  matrices.out_dtype = DType::kFloat32;
  multiply(matrices);
  return out.Read();
}

// For the largest kernel's batch, but NaN where one of the others disagrees in any bit. That tests
// what their invariance assumes of the tensor cores. The plain twin is one kernel for all sizes.
std::vector<float> InvariantProduct(Variant variant, const MatMulParams& matrices, auto multiply) {
  std::vector<float> whole = Product(matrices, kMaxQuantizedTokens + 1, multiply);
  if (variant == Variant::kPlain) return whole;
  for (const int num_tokens : {3, 11, kMaxSkinnyTokens + 1}) {
    const std::vector<float> part = Product(matrices, num_tokens, multiply);
    for (size_t i = 0; i < part.size(); ++i) {
      if (part[i] != whole[i]) whole[i] = std::numeric_limits<float>::quiet_NaN();
    }
  }
  return whole;
}

// For a device so large that a product splits its depth as far as it can.
class SplitScratchArray {
 public:
  SkinnyOptions options() const { return {132, scratch_.data(), {}, /*starts_early=*/true}; }

 private:
  DeviceArray<std::byte> scratch_{std::vector<std::byte>(kSplitScratchBytes)};
};

void Append(const std::vector<float>& more, std::vector<float>& outputs) {
  outputs.insert(outputs.end(), more.begin(), more.end());
}

}  // namespace

std::vector<float> ProbeMatMul(Variant variant, bool invariant) {
  // A run for every chain, of one block or of two, and part of another for one.
  const int depth = invariant ? 1056 : 2080;
  const DeviceArray weight(RandomBFloat16(2, kOutputs * depth, 0.1F));
  const DeviceArray gate(RandomBFloat16(3, kOutputs * depth, 0.1F));
  const MatMulParams single = {.depth = depth, .weight = weight.data()};
  MatMulParams gated = single;
  gated.gate = gate.data();

  std::vector<float> outputs;
  if (invariant) {
    const auto multiply = [&](const MatMulParams& params) {
      InvariantMatMul(variant, params, /*num_multiprocessors=*/0, nullptr);
    };
    for (const MatMulParams& matrices : {single, gated}) {
      Append(InvariantProduct(variant, matrices, multiply), outputs);
    }
    return outputs;
  }
  const SplitScratchArray scratch;
  const auto probe = [&](SkinnyTile tile, const MatMulParams& matrices, int num_tokens,
                         SkinnyOptions options) {
    options.tile = tile;
    const auto multiply = [&](const MatMulParams& p) {
      SkinnyMatMul(variant, p, options, nullptr);
    };
    Append(Product(matrices, num_tokens, multiply), outputs);
  };
  probe(SkinnyTile::kSmall, single, 2, scratch.options());
  probe(SkinnyTile::kDeep, single, 2, {});
  probe(SkinnyTile::kWide, gated, 2, scratch.options());
  probe(SkinnyTile::kSmall, single, 9, scratch.options());
  probe(SkinnyTile::kWide, single, 9, {});
  return outputs;
}

std::vector<float> ProbeQuantizedMatMul(Variant variant, bool invariant,
                                        std::span<const Quantization> formats) {
  constexpr int kDepth = 608;  // With the fewest warps, one of them gets part of a second turn.
  constexpr int kSplitDepth = 2080;
  const auto multiply = [&](const MatMulParams& params) {
    if (invariant) return InvariantQuantizedMatMul(variant, params, nullptr);
    QuantizedMatMul(variant, params, {}, nullptr);
  };
  const SplitScratchArray scratch;
  const auto multiply_split = [&](const MatMulParams& params) {
    QuantizedMatMul(variant, params, scratch.options(), nullptr);
  };
  std::vector<float> outputs;
  for (Quantization format : formats) {
    format.group_size = 96;
    const DeviceArray weight(RandomStrip(2, format, kDepth));
    const DeviceArray gate(RandomStrip(3, format, kDepth));
    const MatMulParams single = {.depth = kDepth, .weight = weight.data(), .quantization = format};
    MatMulParams gated = single;
    gated.gate = gate.data();
    if (invariant) {
      Append(InvariantProduct(variant, gated, multiply), outputs);
      Append(InvariantProduct(variant, single, multiply), outputs);
    } else {
      for (const int num_tokens : {3, 11}) Append(Product(gated, num_tokens, multiply), outputs);
      Append(Product(single, 33, multiply), outputs);
      const DeviceArray deep(RandomStrip(4, format, kSplitDepth));
      Append(Product({.depth = kSplitDepth, .weight = deep.data(), .quantization = format}, 2,
                     multiply_split),
             outputs);
    }
  }
  return outputs;
}

}  // namespace lockstep::cuda
