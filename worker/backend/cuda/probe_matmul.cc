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

}  // namespace

std::vector<float> ProbeMatMul(Variant variant) {
  constexpr int kOutputs = 32;
  constexpr int kDepth = 1056;  // A turn for every warp, and part of another for one.
  const DeviceArray input(RandomBFloat16(1, kMaxSkinnyTokens * kDepth, 1));
  const DeviceArray weight(RandomBFloat16(2, kOutputs * kDepth, 0.1F));
  const DeviceArray gate(RandomBFloat16(3, kOutputs * kDepth, 0.1F));

  std::vector<float> outputs;
  for (const int num_tokens : {3, 11}) {
    for (const bool gated : {false, true}) {
      const DeviceArray out(std::vector<float>(size_t{kOutputs} * num_tokens));
      SkinnyMatMul(variant,
                   {.dtype = DType::kBFloat16,
                    .input = {input.data(), kDepth},
                    .num_tokens = num_tokens,
                    .num_outputs = kOutputs,
                    .depth = kDepth,
                    .weight = weight.data(),
                    .gate = gated ? gate.data() : nullptr,
                    .out = {out.data(), kOutputs},
                    .out_dtype = DType::kFloat32},
                   nullptr);
      for (const float value : out.Read()) outputs.push_back(value);
    }
  }
  return outputs;
}

std::vector<float> ProbeQuantizedMatMul(Variant variant, std::span<const Quantization> formats) {
  constexpr int kOutputs = kStripRows;
  constexpr int kDepth = 608;  // With the fewest warps, one of them gets part of a second turn.
  std::vector<float> outputs;
  for (Quantization format : formats) {
    format.group_size = 96;
    const DeviceArray input(RandomBFloat16(1, kMaxQuantizedTokens * kDepth, 1));
    const DeviceArray weight(RandomStrip(2, format, kDepth));
    const DeviceArray gate(RandomStrip(3, format, kDepth));
    for (const auto& [num_tokens, gated] : {std::pair(3, true), {11, true}, {33, false}}) {
      const DeviceArray out(std::vector<float>(size_t{kOutputs} * num_tokens));
      QuantizedMatMul(variant,
                      {.dtype = DType::kBFloat16,
                       .input = {input.data(), kDepth},
                       .num_tokens = num_tokens,
                       .num_outputs = kOutputs,
                       .depth = kDepth,
                       .weight = weight.data(),
                       .gate = gated ? gate.data() : nullptr,
                       .quantization = format,
                       .out = {out.data(), kOutputs},
                       .out_dtype = DType::kFloat32},
                      /*num_multiprocessors=*/0, nullptr);
      for (const float value : out.Read()) outputs.push_back(value);
    }
  }
  return outputs;
}

}  // namespace lockstep::cuda
