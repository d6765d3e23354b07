#include "worker/backend/cuda/kernel_choice.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include <absl/functional/function_ref.h>
#include <glog/logging.h>

#include "kernels/cuda/attention.h"
#include "worker/backend/cuda/probes.h"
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
  if (std::ranges::equal(probe(Variant::kFast), probe(Variant::kPlain), close)) {
    return Variant::kFast;
  }
  LOG(ERROR) << "THE FAST " << kernel << " KERNEL GIVES WRONG RESULTS ON THIS GPU. Its plain twin "
             << "is used instead, which is right but far slower; please report this";
  return Variant::kPlain;
}

}  // namespace

absl::StatusOr<KernelChoice> ChooseKernels(const JobPlan& job) {
  KernelChoice choice;
  const absl::string_view wanted = absl::NullSafeStringView(std::getenv("LOCKSTEP_CUDA_KERNELS"));
  if (wanted == "plain") return choice;
  if (!wanted.empty()) {
    return InvalidArgument("LOCKSTEP_CUDA_KERNELS is ", Quoted(wanted), "; unset it, or use plain");
  }

  choice.sampler = Compare("SAMPLING", kFloat32Tolerance, ProbeSampler);
  if (job.weight_dtype != DType::kBFloat16) return choice;
  choice.matmul = Compare("MATMUL", kFloat32Tolerance, ProbeMatMul);
  if (const int head_dim = job.config.head_dim; HasFastAttention(job.weight_dtype, head_dim)) {
    choice.prefill = Compare("PREFILL", kBFloat16Tolerance,
                             [&](Variant variant) { return ProbePrefill(variant, head_dim); });
    choice.decode = Compare("DECODE", kBFloat16Tolerance,
                            [&](Variant variant) { return ProbeDecode(variant, head_dim); });
  }
  return choice;
}

}  // namespace lockstep::cuda
