#include "worker/cluster/host_topology.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <glog/logging.h>

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// For a GPU's rank: the steps, NCCL's proxy, and on rank 0 the front ends.
constexpr int kEnoughCores = 4;

std::vector<int> Members(const CpuSet& set) {
  std::vector<int> members;
  for (int i = 0; i < CPU_SETSIZE; ++i) {
    if (set[i]) members.push_back(i);
  }
  return members;
}

CpuSet ReadList(const fs::path& file) {
  std::string list;
  std::ifstream(file) >> list;
  return ParseCpus(list);
}

// A matching of cores to ranks, grown by augmenting paths.
class Dealer {
 public:
  explicit Dealer(std::vector<std::vector<int>> cores_of_rank)
      : cores_of_rank_(std::move(cores_of_rank)) {}

  // Gives `rank` one more core, and leaves the others as many as they had.
  bool Deal(int rank) {
    std::vector<bool> asked(cores_of_rank_.size());
    return Take(rank, asked);
  }

 private:
  bool Take(int rank, std::vector<bool>& asked) {
    asked[rank] = true;
    for (const int core : cores_of_rank_[rank]) {
      if (owners_.emplace(core, rank).second) return true;
    }
    for (const int core : cores_of_rank_[rank]) {
      if (int& owner = owners_[core]; !asked[owner] && Take(owner, asked)) {
        owner = rank;
        return true;
      }
    }
    return false;
  }

  std::vector<std::vector<int>> cores_of_rank_;
  std::map<int, int> owners_;
};

std::vector<CpuSet> MasksOf(std::span<const Affinity> ranks) {
  std::vector<CpuSet> masks;
  for (const Affinity& rank : ranks) masks.push_back(rank.cpus);
  return masks;
}

}  // namespace

CpuSet ParseCpus(absl::string_view list) {
  CpuSet cpus;
  for (const absl::string_view run : absl::StrSplit(list, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(run, '-');
    size_t first = 0;
    size_t last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last)) continue;
    for (size_t cpu = first; cpu <= last && cpu < cpus.size(); ++cpu) cpus.set(cpu);
  }
  return cpus;
}

std::string FormatCpus(const CpuSet& cpus) {
  std::string list;
  for (const int cpu : Members(cpus)) {
    const bool begins = cpu == 0 || !cpus[cpu - 1];
    const bool ends = cpu + 1 == CPU_SETSIZE || !cpus[cpu + 1];
    if (begins || ends) absl::StrAppend(&list, list.empty() ? "" : begins ? "," : "-", cpu);
  }
  return list;
}

Topology Topology::Read(const fs::path& sysfs) {
  const fs::path system = sysfs / "devices/system";
  Topology topology = {.online = ReadList(system / "cpu/online")};
  for (const int cpu : Members(topology.online)) {
    const fs::path siblings = absl::StrCat("cpu/cpu", cpu, "/topology/thread_siblings_list");
    if (int first = 0; std::ifstream(system / siblings) >> first) topology.core_of_cpu[cpu] = first;
  }
  for (const int node : Members(ReadList(system / "node/online"))) {
    topology.cpus_of_node[node] = ReadList(system / absl::StrCat("node/node", node, "/cpulist"));
  }
  return topology;
}

CpuSet Topology::CoresOf(const CpuSet& cpus) const {
  CpuSet cores;
  for (const int cpu : Members(cpus)) {
    cores.set(core_of_cpu.contains(cpu) ? core_of_cpu.at(cpu) : cpu);
  }
  return cores;
}

std::vector<int> Topology::NodesOf(const CpuSet& cpus) const {
  std::vector<int> nodes;
  for (const auto& [node, its_cpus] : cpus_of_node) {
    if ((its_cpus & cpus).any()) nodes.push_back(node);
  }
  return nodes;
}

std::optional<int> NodeOfPciDevice(absl::string_view address, const fs::path& sysfs) {
  int node = -1;
  const fs::path file = sysfs / absl::StrCat("bus/pci/devices/", address, "/numa_node");
  if (!(std::ifstream(file) >> node) || node < 0) return std::nullopt;
  return node;
}

std::vector<int> ShareCores(const Topology& topology, std::span<const CpuSet> masks) {
  std::vector<std::vector<int>> cores_of_rank;
  for (const CpuSet& mask : masks) cores_of_rank.push_back(Members(topology.CoresOf(mask)));
  Dealer dealer(std::move(cores_of_rank));
  std::vector<int> shares(masks.size());
  // A rank that got nothing in one round is out of the later ones.
  for (int round = 0; std::ranges::count(shares, round) > 0; ++round) {
    for (int rank = 0; rank < std::ssize(masks); ++rank) {
      if (shares[rank] == round && dealer.Deal(rank)) ++shares[rank];
    }
  }
  // A step waits for its slowest rank, so a core that only some of them get is of no use.
  for (size_t rank = 0; rank < masks.size(); ++rank) {
    for (size_t other = 0; other < masks.size(); ++other) {
      if (masks[other] == masks[rank]) shares[rank] = std::min(shares[rank], shares[other]);
    }
  }
  return shares;
}

std::vector<Affinity> PlaceNearGpus(const Topology& topology, std::span<const Affinity> ranks) {
  std::vector<Affinity> placed(ranks.begin(), ranks.end());
  for (auto& [cpus, node] : placed) {
    if (node && topology.cpus_of_node.contains(*node)) cpus &= topology.cpus_of_node.at(*node);
  }
  const std::vector<int> before = ShareCores(topology, MasksOf(ranks));
  const std::vector<int> after = ShareCores(topology, MasksOf(placed));
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (after[rank] < std::clamp(before[rank], 1, kEnoughCores)) placed[rank] = ranks[rank];
  }
  return placed;
}

// The mask's cores are lined up by node and cut evenly, and a rank gets the nodes that its part
// touches. So three ranks on two nodes still have a third of the cores each.
std::vector<Affinity> SpreadOverNodes(const Topology& topology, std::span<const Affinity> ranks) {
  std::vector<Affinity> placed(ranks.begin(), ranks.end());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const CpuSet& mask = ranks[rank].cpus;
    const std::vector<int> nodes = topology.NodesOf(mask);
    if (nodes.size() < 2) continue;
    std::vector<int> node_of_core;
    for (const int node : nodes) {
      const size_t num_cores = topology.CoresOf(mask & topology.cpus_of_node.at(node)).count();
      node_of_core.insert(node_of_core.end(), num_cores, node);
    }
    const size_t index = std::ranges::count(ranks.first(rank), mask, &Affinity::cpus);
    const size_t count = std::ranges::count(ranks, mask, &Affinity::cpus);
    const size_t begin = index * node_of_core.size() / count;
    const size_t end = std::max((index + 1) * node_of_core.size() / count, begin + 1);
    CpuSet cpus;
    for (size_t core = begin; core < end; ++core) {
      cpus |= topology.cpus_of_node.at(node_of_core[core]);
    }
    placed[rank].cpus &= cpus;
    if (node_of_core[begin] == node_of_core[end - 1]) placed[rank].node = node_of_core[begin];
  }
  return placed;
}

// A bitset is the kernel's own layout of a mask, of CPUs or of nodes: an array of longs.

CpuSet AllowedCpus() {
  cpu_set_t cpus;
  PCHECK(sched_getaffinity(0, sizeof(cpus), &cpus) == 0);
  return std::bit_cast<CpuSet>(cpus);
}

// It is all for speed, so what a container forbids is left undone.
void Bind(const Affinity& affinity) {
  const auto cpus = std::bit_cast<cpu_set_t>(affinity.cpus);
  std::error_code no_proc;
  for (const auto& thread : fs::directory_iterator("/proc/self/task", no_proc)) {
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof(cpus), &cpus);
  }
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  if (affinity.node && policy == MPOL_DEFAULT) {
    const CpuSet nodes = CpuSet().set(*affinity.node);
    syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, nodes.size());
  }
}

}  // namespace lockstep
