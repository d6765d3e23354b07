// Where one rank's bytes go: as planned, and as found in a running server.
#pragma once

#include <cstdint>
#include <optional>

namespace lockstep {

// In a plan that fits, peak_bytes() is at most the budget.
struct Ledger {
  int64_t budget_bytes = 0;
  int64_t weights_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t overhead_bytes = 0;  // An upper bound on all that our allocator does not hand out.
  int64_t kv_floor_bytes = 0;
  int64_t kv_ceiling_bytes = 0;
  int64_t swap_bytes = 0;                 // Host memory, outside the budget.
  int64_t unquantized_weights_bytes = 0;  // What the same weights would take as floats.

  int64_t fixed_bytes() const { return weights_bytes + workspace_bytes + overhead_bytes; }
  int64_t peak_bytes() const { return fixed_bytes() + kv_ceiling_bytes; }
};

struct MeasuredMemory {
  // The allocator's own counts.
  int64_t weights_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t kv_committed_bytes = 0;

  // All else that the system charges to this process on its device, swap space aside. Unset if the
  // system will not say.
  std::optional<int64_t> overhead_bytes;
};

}  // namespace lockstep
