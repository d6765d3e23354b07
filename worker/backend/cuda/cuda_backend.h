#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/backend/cuda/process_meter.h"
#include "worker/cluster/world.h"
#include "worker/plan/job_plan.h"

namespace lockstep::cuda {

// On the calling thread's current device. Collective. `job` and `world` must outlive the back end.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const JobPlan& job,
                                                           const EngineOptions& options,
                                                           const cudaDeviceProp& gpu,
                                                           const ProcessMeter& meter, World& world);

}  // namespace lockstep::cuda
