// What a rank needs besides weights, workspace and KV.
#pragma once

#include <cstdint>

namespace lockstep {

struct JobPlan;

// The most that a client may send at once, and the most text that it may ask to have decoded.
inline constexpr int64_t kMaxRequestBytes = int64_t{16} << 20;

// What rank 0 may hold in host memory on its clients' behalf.
struct RequestCaps {
  int64_t queued_bytes = 0;  // Requests, from their first byte until they end.
  int64_t unsent_bytes = 0;  // Answers that have yet to go out.
};

// An upper bound. It reads neither the caps nor the ledgers' overhead and KV, and of the pool only
// ceiling_pages, with which it never falls. On a CPU, rank 0's includes a reserve for requests.
int64_t OverheadBytes(const JobPlan& job, int rank);

// For a plan that is otherwise complete, and fits. On a CPU they come from the reserve and from
// what the plan leaves of the budget.
RequestCaps CapsFor(const JobPlan& job);

}  // namespace lockstep
