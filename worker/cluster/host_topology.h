// A host's cores and NUMA nodes, and how its ranks divide them.
#pragma once

#include <sched.h>

#include <bitset>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

namespace lockstep {

using CpuSet = std::bitset<CPU_SETSIZE>;

// In the kernel's notation: "0-3,8".
CpuSet ParseCpus(absl::string_view list);
std::string FormatCpus(const CpuSet& cpus);

struct Topology {
  // What sysfs does not tell is taken to be plain: a core for each CPU, and no nodes.
  static Topology Read(const std::filesystem::path& sysfs = "/sys");

  // A core goes by its first CPU. Two threads on one share its arithmetic units, so they count
  // once.
  CpuSet CoresOf(const CpuSet& cpus) const;
  std::vector<int> NodesOf(const CpuSet& cpus) const;

  CpuSet online;
  std::map<int, int> core_of_cpu;
  std::map<int, CpuSet> cpus_of_node;
};

// Of a device such as "0000:3b:00.0". Unset where the firmware does not say.
std::optional<int> NodeOfPciDevice(absl::string_view address,
                                   const std::filesystem::path& sysfs = "/sys");

// How many cores each rank has to itself, when they are dealt out as evenly as the ranks' masks
// allow. Ranks with one mask get one number, which is 0 if they outnumber its cores.
std::vector<int> ShareCores(const Topology& topology, std::span<const CpuSet> masks);

// Where a rank runs, and where its memory should come from.
struct Affinity {
  CpuSet cpus;
  std::optional<int> node;
};

// For the ranks of one host, each given with its inherited mask and its GPU's node. None leaves its
// mask. A rank takes the cores of its GPU's node, unless that would starve it.
std::vector<Affinity> PlaceNearGpus(const Topology& topology, std::span<const Affinity> ranks);

// Likewise without GPUs: ranks that have one mask are spread over its nodes.
std::vector<Affinity> SpreadOverNodes(const Topology& topology, std::span<const Affinity> ranks);

// The calling thread's mask.
CpuSet AllowedCpus();

// Moves every thread of this process. The node is preferred, not demanded, by the calling thread
// and those that it starts; a policy that the user has set, with numactl, stays.
void Bind(const Affinity& affinity);

}  // namespace lockstep
