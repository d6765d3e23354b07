#include "worker/backend/cuda/kernel_choice.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <string>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>
#include <glog/logging.h>

#include "kernels/cuda/attention.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/probes.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep::cuda {
namespace {

// Above what rounding does to the probes' outputs, and far below what a misplaced element does.
constexpr float kBFloat16Tolerance = 0x1p-6F;
constexpr float kFloat32Tolerance = 1e-3F;

Variant Compare(absl::string_view kernel, float tolerance,
                absl::FunctionRef<std::vector<float>(Variant)> probe) {
  const auto close = [&](float fast, float plain) { return std::abs(fast - plain) <= tolerance; };
  const std::vector<float> fast = probe(Variant::kFast);
  const std::vector<float> plain = probe(Variant::kPlain);
  const cudaError_t error = cudaGetLastError();
  if (error == cudaErrorMemoryAllocation)
    throw OutOfDeviceMemory();  // Loading a kernel takes some.
  if (error == cudaSuccess && std::ranges::equal(fast, plain, close)) return Variant::kFast;
  const std::string fault = error == cudaSuccess ? "GIVES WRONG RESULTS ON THIS GPU"
                                                 : absl::StrCat("FAILS TO LAUNCH ON THIS GPU (",
                                                                cudaGetErrorString(error), ")");
  LOG(ERROR) << "THE FAST " << kernel << " KERNEL " << fault << ". Its plain twin is used instead, "
             << "which is right but far slower; please report this";
  return Variant::kPlain;
}

// Every form of codes, scales and zero points that the model has. Groups are the probe's to choose.
std::vector<Quantization> FormatsOf(const ModelConfig& config) {
  std::vector<Quantization> formats;
  for (const auto& layer : config.formats) {
    for (const TensorFormat& tensor : layer) {
      Quantization format = tensor.quantization;
      format.group_size = 0;
      if (format && std::ranges::count(formats, format) == 0) formats.push_back(format);
    }
  }
  return formats;
}

}  // namespace

absl::StatusOr<KernelChoice> ChooseKernels(const JobPlan& job) try {
  KernelChoice choice;
  const absl::string_view wanted = absl::NullSafeStringView(std::getenv("LOCKSTEP_CUDA_KERNELS"));
  if (wanted == "plain") return choice;
  if (!wanted.empty() && wanted != "serial") {
    return InvalidArgument("LOCKSTEP_CUDA_KERNELS is ", Quoted(wanted),
                           "; unset it, or use plain or serial");
  }
  choice.start_early = wanted.empty();

  choice.sampler = Compare("SAMPLING", kFloat32Tolerance, ProbeSampler);
  if (job.weight_dtype != DType::kBFloat16) return choice;
  choice.matmul = Compare("MATMUL", kFloat32Tolerance,
                          [&](Variant variant) { return ProbeMatMul(variant, job.deterministic); });
  const std::vector<Quantization> formats = FormatsOf(job.config);
  choice.quantized_matmul = Compare("QUANTIZED MATMUL", kBFloat16Tolerance, [&](Variant variant) {
    return ProbeQuantizedMatMul(variant, job.deterministic, formats);
  });
  if (const int head_dim = job.config.head_dim; !HasFastAttention(job.weight_dtype, head_dim)) {
    LOG(WARNING)
        << "attention will be slow: only head sizes 64, 128 and 256 have fast kernels, and "
        << "this model's is " << head_dim;
  } else if (job.deterministic) {
    choice.prefill = choice.decode = Compare("ATTENTION", kBFloat16Tolerance, [&](Variant variant) {
      return ProbeDeterministicAttention(variant, job.kv_format);
    });
  } else {
    choice.prefill = Compare("PREFILL", kBFloat16Tolerance,
                             [&](Variant variant) { return ProbePrefill(variant, job.kv_format); });
    choice.decode = Compare("DECODE", kBFloat16Tolerance,
                            [&](Variant variant) { return ProbeDecode(variant, job.kv_format); });
  }
  return choice;
} catch (const OutOfDeviceMemory&) {
  return DoesNotFit("the check of its kernels");
}

KernelChoice CommonChoice(std::span<const KernelChoice> choices) {
  using Choice = KernelChoice;
  constexpr std::array kKernels = {&Choice::matmul, &Choice::quantized_matmul, &Choice::prefill,
                                   &Choice::decode, &Choice::sampler};
  static_assert(offsetof(Choice, start_early) == kKernels.size() * sizeof(Variant));
  Choice common = choices.front();
  for (const Choice& choice : choices) {
    for (const auto kernel : kKernels) {
      if (choice.*kernel == Variant::kPlain) common.*kernel = Variant::kPlain;
    }
    common.start_early = common.start_early && choice.start_early;
  }
  return common;
}

}  // namespace lockstep::cuda
