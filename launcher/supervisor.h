#pragma once

#include <functional>

#include <absl/status/status.h>

#include "worker/cluster/launcher_channel.h"
#include "worker/flags/launch.h"

namespace lockstep {

using OnReady = std::function<void(const Addresses&)>;

// Checks the plan, fetches the model, starts the ranks, calls `on_ready` with their addresses,
// and returns when all of them are gone. SIGTERM drains the job; SIGINT and StopJob stop it.
absl::Status SuperviseJob(const Launch& launch, OnReady on_ready);

// For any thread, once the job is ready.
void StopJob();

}  // namespace lockstep
