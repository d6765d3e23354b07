#include <cmath>

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/quantized.h"
#include "kernels/random.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/probes.h"

namespace lockstep::cuda {
namespace {

std::vector<uint16_t> RandomBFloat16(uint64_t key, int count, float limit) {
  std::vector<uint16_t> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = FloatToBFloat16(limit * static_cast<float>(2 * UniformDraw(key, i) - 1));
  }
  return values;
}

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

// Has `multiply` take some random tokens through `matrices`, and appends the product to `outputs`.
void AppendProduct(MatMulParams matrices, int num_tokens, auto multiply,
                   std::vector<float>& outputs) {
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
  for (const float value : out.Read()) outputs.push_back(value);
}

}  // namespace

std::vector<float> ProbeMatMul(Variant variant) {
  constexpr int kDepth = 1056;  // A turn for every warp, and part of another for one.
  const DeviceArray weight(RandomBFloat16(2, kOutputs * kDepth, 0.1F));
  const DeviceArray gate(RandomBFloat16(3, kOutputs * kDepth, 0.1F));
  const auto multiply = [&](const MatMulParams& params) { SkinnyMatMul(variant, params, nullptr); };

  std::vector<float> outputs;
  for (const int num_tokens : {3, 11}) {
    for (const bool gated : {false, true}) {
      AppendProduct(
          {.depth = kDepth, .weight = weight.data(), .gate = gated ? gate.data() : nullptr},
          num_tokens, multiply, outputs);
    }
  }
  return outputs;
}

std::vector<float> ProbeQuantizedMatMul(Variant variant, std::span<const Quantization> formats) {
  constexpr int kDepth = 608;  // With the fewest warps, one of them gets part of a second turn.
  const auto multiply = [&](const MatMulParams& params) {
    QuantizedMatMul(variant, params, /*num_multiprocessors=*/0, nullptr);
  };
  std::vector<float> outputs;
  for (Quantization format : formats) {
    format.group_size = 96;
    const DeviceArray weight(RandomStrip(2, format, kDepth));
    const DeviceArray gate(RandomStrip(3, format, kDepth));
    for (const auto& [num_tokens, gated] : {std::pair(3, true), {11, true}, {33, false}}) {
      AppendProduct({.depth = kDepth,
                     .weight = weight.data(),
                     .gate = gated ? gate.data() : nullptr,
                     .quantization = format},
                    num_tokens, multiply, outputs);
    }
  }
  return outputs;
}

}  // namespace lockstep::cuda
