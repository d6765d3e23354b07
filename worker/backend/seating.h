// Before a rank uses its device: whether the ranks' GPUs can work together, and where on its host
// each rank should run.
#pragma once

#include <span>
#include <string>

#include <absl/status/statusor.h>

#include "worker/backend/gpu_facts.h"
#include "worker/cluster/world.h"
#include "worker/plan/options.h"

namespace lockstep {

// Refuses, by rank, what NCCL would fail on with no explanation.
absl::Status CheckGpuClaims(std::span<const GpuClaim> claims);

struct Seat {
  bool job_uses_gpus;
  absl::StatusOr<GpuIdentity> gpu;  // ChooseDevice explains a lack of one.
  GpuClaim claim;
  std::string unpinning_advice;  // Empty unless the rank was started on one core of several.
};

// Finds this rank's GPU, and binds the process to a NUMA node. Call it early, since memory that is
// already in use does not move. Collective.
Seat TakeSeat(World& world, Device wanted);

// Returns a warning for rank 0 to log, which is mostly empty. Collective: all get the same.
absl::StatusOr<std::string> CheckSeats(World& world, const Seat& seat);

}  // namespace lockstep
