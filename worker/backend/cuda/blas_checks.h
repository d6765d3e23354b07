// Start-up's checks of what cuBLASLt computes on this GPU.
#pragma once

#include <absl/status/statusor.h>

#include "worker/backend/cuda/blas.h"
#include "worker/backend/cuda/kernel_choice.h"
#include "worker/plan/job_plan.h"

namespace lockstep::cuda {

// cuBLASLt has no twin to fall back on, so a wrong product is an error.
absl::Status CheckBlas(const Blas& blas, cudaStream_t stream);

// Whether the options ask for MultiplyInFp8, the job and the GPU allow it, and it agrees with the
// plain kernel here. If they ask in vain, it warns.
absl::StatusOr<bool> ChooseFp8MatMul(const JobPlan& job, const EngineOptions& options,
                                     const cudaDeviceProp& gpu, const KernelChoice& kernels,
                                     const Blas* blas, cudaStream_t stream);

}  // namespace lockstep::cuda
