#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/backend/cpu/output_head.h"
#include "worker/cluster/world.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

// Collective. `job` and `world` must outlive the back end.
absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const JobPlan& job, World& world,
                                                          LogitsObserver observer = {});

}  // namespace lockstep
