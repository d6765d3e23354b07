// What a rank may use of the machine that it runs on.
#pragma once

#include <optional>
#include <string>

#include "worker/cluster/world.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

inline constexpr char kVisibleDevices[] = "CUDA_VISIBLE_DEVICES";

// A rank's entry in an inherited list of devices, which is null if there is none. Entries are
// opaque (indices or UUIDs). A rank beyond the list gets no device rather than someone else's.
std::string VisibleDeviceFor(const char* inherited, int local_rank);

std::string HostName();

// Divides the host's memory among its ranks, and cores among the ranks that may run on them, within
// the cgroup's limits. Collective.
RankResources ShareHost(World& world);

// On a host of several NUMA nodes, binds this process to its GPU's, or spreads CPU ranks over them.
// Collective.
void SettleOnHost(World& world, bool has_gpu, std::optional<int> gpu_node);

// The way out, if mpirun or Slurm has left this process one core of several; else empty.
std::string AdviceIfPinned();

}  // namespace lockstep
