// The subcommands that start a job or prepare for one. Those that talk to a server are in client/.
#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>

#include "launcher/client/commands.h"
#include "launcher/job.h"
#include "worker/checkpoint/hub/hub.h"

namespace lockstep {

struct PlanOptions {
  // Between commas, one for each rank; or just one, for any number of ranks.
  std::optional<std::string> gpu_names;
  std::optional<std::string> gpu_sizes;
  bool compare = false;
  bool json = false;
};

struct BatchOptions {
  std::string input;
  std::string output;
};

absl::Status Batch(const Launch& launch, const BatchOptions& options);
absl::Status Run(Launch launch, const GenerateOptions& request);
absl::Status Plan(const Launch& launch, const PlanOptions& options);
absl::Status Doctor(const Launch& launch, bool json);
absl::Status Download(const ModelSource& source);

}  // namespace lockstep
