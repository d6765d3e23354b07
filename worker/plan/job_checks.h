#pragma once

#include <absl/status/status.h>

#include "worker/checkpoint/model_config.h"
#include "worker/plan/options.h"

namespace lockstep {

// Refuses flags that contradict each other.
absl::Status CheckOptions(const EngineOptions& options);

// Refuses those, and what no amount of memory would make possible.
absl::Status CheckJob(const ModelConfig& config, const EngineOptions& options, int num_ranks);

}  // namespace lockstep
