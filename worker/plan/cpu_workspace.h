#pragma once

#include <cstdint>

#include "worker/plan/buffers.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

// Everything that a CPU rank needs for a step besides weights and KV. The back end carves these
// very sizes from one allocation.
struct CpuWorkspace {
  // Logits are computed for this many rows at a time, however many a step wants.
  static constexpr int kLogitsTileRows = 48;

  CpuWorkspace(const JobPlan& job, int rank);

  PerBuffer<int> widths;

  // Counts of four-byte elements.
  PerBuffer<int64_t> buffers;
  int64_t matmul_input;
  int64_t rotations;  // For one kind of layer.
  int64_t page_table;
  int64_t token_table;
  int64_t sampler;  // For one thread.

  int64_t private_bytes;   // All of those together.
  int64_t exchange_bytes;  // The most that a rank shares at once; the same on every rank.

  // A rank has two buffers to share, and uses them in turn.
  int64_t total_bytes() const { return private_bytes + 2 * exchange_bytes; }
};

}  // namespace lockstep
