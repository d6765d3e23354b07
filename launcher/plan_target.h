#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "launcher/host_gpus.h"
#include "launcher/subcommands.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/machine.h"

namespace lockstep {

// What a plan is for: the GPUs that the flags describe, or else this host.
struct Target {
  Machine machine;
  std::vector<HostGpu> gpus;
  std::string flag;                // That described them, if one did.
  std::vector<std::string> items;  // Its list, by GPU.

  std::string DeviceName(size_t rank) const {
    return gpus.empty() ? "cpu" : gpus[machine.has_any_number ? 0 : rank].name;
  }
};

// A list of GPUs also sets the number of ranks in `job`.
absl::StatusOr<Target> ChooseTarget(const PlanOptions& options, JobOptions& job);

// For one stream. Unset unless the cards are known.
std::optional<double> TokensPerSecondBound(const JobPlan& job, const Target& target);

}  // namespace lockstep
