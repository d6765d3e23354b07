#pragma once

#include <span>

#include <absl/status/statusor.h>

#include "kernels/cuda/kernels.h"
#include "worker/plan/job_plan.h"

namespace lockstep::cuda {

struct KernelChoice {
  Variant matmul = Variant::kPlain;
  Variant quantized_matmul = Variant::kPlain;
  Variant prefill = Variant::kPlain;
  Variant decode = Variant::kPlain;
  Variant sampler = Variant::kPlain;
  bool start_early = false;  // Whether a small step's kernels overlap, where the GPU can.
};

// Each fast kernel that suits the job and agrees with its plain twin on this GPU.
// LOCKSTEP_CUDA_KERNELS=plain asks for the twins, and runs no fast kernel at all; with
// "serial", none starts early.
absl::StatusOr<KernelChoice> ChooseKernels(const JobPlan& job);

// Twins round differently, so ranks that must give the same bits take only the fast kernels that
// all of them chose.
KernelChoice CommonChoice(std::span<const KernelChoice> choices);

}  // namespace lockstep::cuda
