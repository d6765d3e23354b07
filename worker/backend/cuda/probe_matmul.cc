#include "kernels/cuda/matmul.h"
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

}  // namespace lockstep::cuda
