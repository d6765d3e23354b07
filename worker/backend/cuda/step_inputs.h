#pragma once

#include <cstddef>

#include <absl/status/status.h>

#include "kernels/cuda/kernels.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/plan/cuda_workspace.h"
#include "worker/plan/step_plan.h"

namespace lockstep::cuda {

// All that the launches of a step depend on. The rest is in device memory.
struct StepShape {
  int num_rows = 0;
  int num_pages = 0;
  int num_decode_tiles = 0;  // They come first.
  int num_prefill_tiles = 0;
  int num_readouts = 0;
  bool is_decode = false;  // Each row is a sequence's only one, and readout i is of row i.
};

bool IsDecodeStep(const StepPlan& plan);

// Writes a plan to `mirror`, as the kernels read it, and queues its copy to `device`; both have the
// layout of `workspace`. A decode step is padded to `num_rows`.
absl::StatusOr<StepShape> UploadStep(const StepPlan& plan, int num_rows,
                                     const CudaWorkspace& workspace, std::byte* mirror,
                                     std::byte* device, cudaStream_t stream);

// Queues the copy of the plan's restored tokens to `table`, by way of `mirror`.
absl::Status RestoreTokens(const StepPlan& plan, const CudaWorkspace& workspace, std::byte* mirror,
                           TokenTable table, cudaStream_t stream);

}  // namespace lockstep::cuda
