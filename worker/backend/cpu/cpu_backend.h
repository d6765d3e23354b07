#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/cluster/world.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

// Collective. Both arguments must outlive the back end.
absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const JobPlan& job, World& world);

}  // namespace lockstep
