// What a rank needs besides weights, workspace and KV.
#pragma once

#include <cstdint>

namespace lockstep {

struct JobPlan;

// What rank 0 may hold in host memory on its clients' behalf.
struct RequestCaps {
  int64_t queued_bytes = 0;  // Requests, from their first byte until they end.
  int64_t unsent_bytes = 0;  // Answers that have yet to go out.
};

// An upper bound. It reads all of `job` but the pool, the caps, and the ledgers' overhead and KV.
int64_t OverheadBytes(const JobPlan& job, int rank);

// For a plan that is otherwise complete, and fits.
RequestCaps CapsFor(const JobPlan& job);

}  // namespace lockstep
