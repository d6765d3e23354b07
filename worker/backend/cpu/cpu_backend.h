#pragma once

#include <functional>
#include <memory>
#include <span>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/cluster/world.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

// For measuring accuracy: sees the logits of the readouts that fall to this rank, on any thread.
using LogitsObserver = std::function<void(int row, std::span<const float> logits)>;

// Collective. `job` and `world` must outlive the back end.
absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const JobPlan& job, World& world,
                                                          LogitsObserver observer = {});

}  // namespace lockstep
