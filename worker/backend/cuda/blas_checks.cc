#include "worker/backend/cuda/blas_checks.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include <glog/logging.h>

#include "kernels/cuda/quantized.h"
#include "kernels/random.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/fp8_matmul.h"
#include "worker/base/status.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep::cuda {
namespace {

// Whole, so that every order of summation gives the same bits.
float SmallNumber(int row, int column) { return static_cast<float>(SplitMix(row, column) % 7) - 3; }

// The FP8 check's product. Its operands are small whole numbers times powers of two, and each token
// has a 7, so rounding it to E4M3 changes nothing, and the bare sums are exact in any order.
constexpr int kFp8Tokens = 19;
constexpr int kFp8Outputs = 2 * kStripRows;
constexpr int kFp8Depth = 160;

std::vector<uint16_t> CheckedInput() {
  std::vector<uint16_t> input(size_t{kFp8Tokens} * kFp8Depth);
  for (int i = 0; i < kFp8Tokens * kFp8Depth; ++i) {
    const auto [token, column] = std::div(i, kFp8Depth);
    const float value = column == token ? 7 : SmallNumber(token, column);
    input[i] = FloatToBFloat16(std::ldexp(value, -(token % 3)));
  }
  return input;
}

std::vector<std::byte> CheckedWeights(int key, const Quantization& format) {
  QuantizedRows rows;
  rows.Resize(kFp8Outputs, kFp8Depth, 1);
  for (int row = 0; row < kFp8Outputs; ++row) {
    for (int column = 0; column < kFp8Depth; ++column) {
      rows.codes(row)[column] = FloatToFp8(SmallNumber(key + row, column));
    }
    rows.scales(row)[0] = std::ldexp(1.0F, -5 - (key + row) % 3);
  }
  std::vector<std::byte> bytes(MatrixBytes(DType::kBFloat16, format, kFp8Outputs, kFp8Depth));
  PackQuantizedRows(
      rows, QuantizedMatrix::Of({bytes.data(), DType::kBFloat16, kFp8Outputs, kFp8Depth, format}),
      0);
  return bytes;
}

// The plain kernel gets the weights in the usual layout. With a gate, the result is bf16.
absl::StatusOr<std::vector<float>> CheckedProduct(Variant variant, bool gated, const Blas& blas,
                                                  cudaStream_t stream) {
  const Quantization format = {.codes = Codes::kFp8,
                               .group_size = variant == Variant::kFast ? 0 : kFp8Depth};
  const DeviceArray input(CheckedInput());
  const DeviceArray weight(CheckedWeights(100, format));
  const DeviceArray gate(CheckedWeights(200, format));
  const std::vector<float> zeros(size_t{kFp8Tokens} * kFp8Outputs);
  const DeviceArray out(zeros);
  const DeviceArray gates(zeros);
  const DeviceArray scratch(std::vector<std::byte>(size_t{2} * kFp8Tokens * kFp8Depth));
  const MatMulParams product = {.dtype = DType::kBFloat16,
                                .input = {input.data(), kFp8Depth},
                                .num_tokens = kFp8Tokens,
                                .num_outputs = kFp8Outputs,
                                .depth = kFp8Depth,
                                .weight = weight.data(),
                                .gate = gated ? gate.data() : nullptr,
                                .activation = gated ? Activation::kRelu : Activation::kNone,
                                .quantization = format,
                                .out = {out.data(), kFp8Outputs},
                                .out_dtype = gated ? DType::kBFloat16 : DType::kFloat32};
  absl::Status status;
  if (variant == Variant::kFast) {
    const std::span<std::byte> room(scratch.data(), scratch.size());
    status = MultiplyInFp8(blas, product, {room, gates.data()}, stream);
  } else {
    QuantizedMatMul(variant, product, {}, stream);
  }
  const std::vector<float> stored = out.Read();
  RETURN_IF_ERROR(status);
  std::vector<float> outputs(stored.size());
  for (int i = 0; i < std::ssize(stored); ++i) {
    outputs[i] = ElementToFloat(stored.data(), product.out_dtype, i);
  }
  return outputs;
}

absl::Status CheckFp8MatMul(const Blas& blas, cudaStream_t stream) try {
  // Four roundings to bf16: of two bare products, and of each side's result.
  const auto close = [](float fast, float plain) {
    return std::abs(fast - plain) <= std::abs(plain) * 0x1p-6F;
  };
  for (const bool gated : {false, true}) {
    ASSIGN_OR_RETURN(const auto fast, CheckedProduct(Variant::kFast, gated, blas, stream));
    ASSIGN_OR_RETURN(const auto plain, CheckedProduct(Variant::kPlain, gated, blas, stream));
    RETURN_IF_ERROR(ToStatus(cudaGetLastError(), "launch a kernel"));
    if (!std::ranges::equal(fast, plain, close)) {
      return absl::InternalError(
          "THE FP8 MATMUL GIVES WRONG RESULTS ON THIS GPU; please report this");
    }
  }
  return absl::OkStatus();
} catch (const OutOfDeviceMemory&) {
  return DoesNotFit("the check of the FP8 matmul");
}

bool HasFp8ByRow(const ModelConfig& config) {
  const auto by_row = [](const TensorFormat& tensor) {
    return tensor.quantization.codes == Codes::kFp8 && tensor.quantization.group_size == 0;
  };
  return std::ranges::any_of(config.formats,
                             [&](const auto& layer) { return std::ranges::any_of(layer, by_row); });
}

}  // namespace

absl::Status CheckBlas(const Blas& blas, cudaStream_t stream) try {
  constexpr int kTokens = kMaxSkinnyTokens + 1;
  constexpr int kOutputs = 32;
  constexpr int kDepth = 64;
  std::vector<uint16_t> rows;  // The weight's, then the input's.
  for (int i = 0; i < (kOutputs + kTokens) * kDepth; ++i)
    rows.push_back(FloatToBFloat16(SmallNumber(i / kDepth, i % kDepth)));
  std::vector<float> expected(size_t{kTokens} * kOutputs);
  const DeviceArray out(expected);
  for (int i = 0; i < std::ssize(expected); ++i) {
    for (int k = 0; k < kDepth; ++k)
      expected[i] += SmallNumber(kOutputs + i / kOutputs, k) * SmallNumber(i % kOutputs, k);
  }

  const DeviceArray operands(rows);
  RETURN_IF_ERROR(blas.Multiply({.dtype = DType::kBFloat16,
                                 .input = {operands.data() + kOutputs * kDepth, kDepth},
                                 .num_tokens = kTokens,
                                 .num_outputs = kOutputs,
                                 .depth = kDepth,
                                 .weight = operands.data(),
                                 .out = {out.data(), kOutputs},
                                 .out_dtype = DType::kFloat32},
                                stream));
  if (out.Read() == expected) return absl::OkStatus();
  return absl::InternalError(
      "cuBLASLt gives wrong results on this GPU; please report this, or use --device cpu");
} catch (const OutOfDeviceMemory&) {
  return DoesNotFit("the check of cuBLASLt");
}

absl::StatusOr<bool> ChooseFp8MatMul(const JobPlan& job, const EngineOptions& options,
                                     const cudaDeviceProp& gpu, const KernelChoice& kernels,
                                     const Blas* blas, cudaStream_t stream) {
  if (!AsksForFp8Inputs(options)) return false;
  const auto decline = [](absl::string_view reason) {
    LOG(WARNING) << "--quantization " << kFp8InputsWord
                 << " runs as fp8, which rounds no input: " << reason;
    return false;
  };
  if (job.deterministic) return decline("--deterministic does without cuBLASLt");
  if (job.weight_dtype != DType::kBFloat16) return decline("--dtype float32 rounds nothing");
  if (!HasFp8ByRow(job.config)) return decline("no matrix has one scale for each row or tensor");
  if (gpu.major * 10 + gpu.minor < 89) return decline("FP8 tensor cores begin with sm_89");
  if (kernels.quantized_matmul == Variant::kPlain) return decline("the plain kernels are in use");
  const absl::Status checked = CheckFp8MatMul(*blas, stream);
  if (absl::IsInternal(checked)) return decline(checked.message());
  RETURN_IF_ERROR(checked);
  return true;
}

}  // namespace lockstep::cuda
