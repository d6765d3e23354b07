#pragma once

#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/backend/gpu.h"
#include "worker/backend/reducer.h"
#include "worker/cluster/world.h"
#include "worker/doctor/facts.h"

namespace lockstep {

inline constexpr int kPrefillTokens = 512;

// The CPU back end's, or with a `gpu` NCCL's, for a prefill of `hidden_size`. Collective.
absl::StatusOr<std::unique_ptr<Reducer>> CreateReducer(World& world, const Gpu* gpu,
                                                       int hidden_size, absl::Duration timeout);

// Checks and times the sums of one token and of a prefill. Collective, but a rank that fails does
// not tell the others, which may be stuck.
absl::StatusOr<std::vector<AllReduceTime>> TimeAllReduces(World& world, Reducer& reducer,
                                                          int hidden_size);

}  // namespace lockstep
