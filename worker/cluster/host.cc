#include "worker/cluster/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <set>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <glog/logging.h>

#include "worker/cluster/cgroup.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

struct HostLimits {
  int64_t memory_bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  int64_t num_cpus = INT_MAX;
};

// Reads the files of both versions of cgroups. Where one is absent or says "max", the read fails.
HostLimits ReadHostLimits() {
  HostLimits limits;
  for (const fs::path& folder : CgroupFolders()) {
    int64_t bytes = 0;
    if (std::ifstream(folder / "memory.max") >> bytes ||
        std::ifstream(folder / "memory.limit_in_bytes") >> bytes) {
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
    }
    int64_t quota = 0;
    int64_t period = 0;
    const bool has_quota = std::ifstream(folder / "cpu.max") >> quota >> period ||
                           (std::ifstream(folder / "cpu.cfs_quota_us") >> quota &&
                            std::ifstream(folder / "cpu.cfs_period_us") >> period);
    if (has_quota && quota > 0) limits.num_cpus = std::min(limits.num_cpus, quota / period);
  }
  return limits;
}

// Two threads on one core share its arithmetic units, so they count once.
int64_t CountCores(const cpu_set_t& cpus) {
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &cpus)) continue;
    std::string siblings = absl::StrCat(cpu);
    std::ifstream(
        absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >>
        siblings;
    cores.insert(siblings);
  }
  return std::ssize(cores);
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
  cpu_set_t own_cpus;
  PCHECK(sched_getaffinity(0, sizeof(own_cpus), &own_cpus) == 0);
  const std::vector<std::string> hosts = world.AllGatherText(HostName());
  const std::vector<cpu_set_t> cpus = world.AllGatherValue(own_cpus);

  int ranks_on_host = 0;
  int ranks_on_cores = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (hosts[rank] != hosts[world.rank()]) continue;
    ++ranks_on_host;
    if (CPU_EQUAL(&cpus[rank], &own_cpus)) ++ranks_on_cores;
  }
  const HostLimits limits = ReadHostLimits();
  const int64_t num_threads =
      std::min(CountCores(own_cpus) / ranks_on_cores, limits.num_cpus / ranks_on_host);
  const int64_t share_bytes = limits.memory_bytes / ranks_on_host;
  return {.memory_bytes = share_bytes,
          .num_threads = std::max(static_cast<int>(num_threads), 1),
          .host_bytes = share_bytes};
}

}  // namespace lockstep
