#pragma once

#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/backend/reducer.h"
#include "worker/cluster/world.h"

namespace lockstep::cuda {

// On the calling thread's current device, connected and checked as a back end is. Collective.
absl::StatusOr<std::unique_ptr<Reducer>> CreateNcclReducer(World& world, int max_count,
                                                           absl::Duration timeout);

}  // namespace lockstep::cuda
