#include "worker/cluster/host.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <glog/logging.h>

#include "worker/cluster/cgroup.h"
#include "worker/cluster/host_memory.h"
#include "worker/cluster/host_topology.h"
#include "worker/cluster/task_environment.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Reads the files of both versions of cgroups. Where one is absent or says "max", the read fails.
int64_t CpuLimit() {
  int64_t num_cpus = INT_MAX;
  for (const fs::path& folder : CgroupFolders()) {
    int64_t quota = 0;
    int64_t period = 0;
    const bool has_quota = std::ifstream(folder / "cpu.max") >> quota >> period ||
                           (std::ifstream(folder / "cpu.cfs_quota_us") >> quota &&
                            std::ifstream(folder / "cpu.cfs_period_us") >> period);
    if (has_quota && quota > 0) num_cpus = std::min(num_cpus, quota / period);
  }
  return num_cpus;
}

// The values of the ranks on this host, and which of them is this rank's.
template <typename T>
std::pair<std::vector<T>, size_t> GatherOnHost(World& world, const T& value) {
  const std::vector<std::string> hosts = world.AllGatherText(HostName());
  const std::vector<T> all = world.AllGatherValue(value);
  std::vector<T> here;
  size_t own = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank == world.rank()) own = here.size();
    if (hosts[rank] == hosts[world.rank()]) here.push_back(all[rank]);
  }
  return {here, own};
}

}  // namespace

std::string VisibleDeviceFor(const char* inherited, int local_rank) {
  if (inherited == nullptr) return absl::StrCat(local_rank);
  const std::vector<absl::string_view> entries =
      absl::StrSplit(inherited, ',', absl::SkipWhitespace());
  if (local_rank >= std::ssize(entries)) return "";
  return std::string(absl::StripAsciiWhitespace(entries[local_rank]));
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  PCHECK(gethostname(name.data(), name.size()) == 0);
  return name.data();
}

RankResources ShareHost(World& world) {
  const auto [masks, own] = GatherOnHost(world, AllowedCpus());
  const int64_t num_threads =
      std::min<int64_t>(ShareCores(Topology::Read(), masks)[own], CpuLimit() / std::ssize(masks));
  const int64_t share_bytes = HostLimitBytes() / std::ssize(masks);
  return {.memory_bytes = share_bytes,
          .num_threads = std::max(static_cast<int>(num_threads), 1),
          .host_bytes = share_bytes};
}

void SettleOnHost(World& world, bool has_gpu, std::optional<int> gpu_node) {
  const auto [ranks, own] = GatherOnHost(world, Affinity{AllowedCpus(), gpu_node});
  const Topology topology = Topology::Read();
  if (topology.cpus_of_node.size() < 2) return;
  Bind((has_gpu ? PlaceNearGpus : SpreadOverNodes)(topology, ranks)[own]);
}

std::string AdviceIfPinned() {
  const Topology topology = Topology::Read();
  const bool pinned =
      topology.CoresOf(AllowedCpus()).count() == 1 && topology.CoresOf(topology.online).count() > 1;
  return pinned ? TaskEnvironment::OfThisProcess().unpinning_advice : "";
}

}  // namespace lockstep
