#include "worker/cluster/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "worker/cluster/cgroup.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// From a file of lines that start with a name and a number.
std::optional<int64_t> ReadField(const fs::path& file, const std::string& name) {
  std::ifstream lines(file);
  int64_t value = 0;
  for (std::string word; lines >> word >> value;) {
    if (word == name) return value;
    lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

// The last of a machine's memory is left to the programs that run from it.
int64_t LessMargin(int64_t free_bytes, int64_t total_bytes) {
  const int64_t margin = std::clamp<int64_t>(total_bytes / 64, 8 << 20, 256 << 20);
  return std::max<int64_t>(free_bytes - margin, 0);
}

int64_t HostBytes() { return int64_t{sysconf(_SC_PHYS_PAGES)} * getpagesize(); }

// Of either version. Where a file is absent or says "max", the read fails.
int64_t CgroupLimitBytes(const fs::path& folder) {
  int64_t bytes = 0;
  const bool limited = std::ifstream(folder / "memory.limit_in_bytes") >> bytes ||
                       std::ifstream(folder / "memory.max") >> bytes;
  return limited ? bytes : HostBytes();
}

}  // namespace

int64_t HostLimitBytes() {
  int64_t limit = HostBytes();
  for (const fs::path& folder : CgroupFolders()) limit = std::min(limit, CgroupLimitBytes(folder));
  return limit;
}

int64_t SpareHostBytes() {
  const std::optional<int64_t> available_kib = ReadField("/proc/meminfo", "MemAvailable:");
  int64_t spare = LessMargin(available_kib ? *available_kib << 10 : HostBytes(), HostBytes());
  for (const fs::path& folder : CgroupFolders()) {
    spare = std::min(spare, SpareCgroupBytes(folder).value_or(spare));
  }
  return spare;
}

std::optional<int64_t> SpareCgroupBytes(const fs::path& folder) {
  const int64_t limit = CgroupLimitBytes(folder);
  if (limit >= HostBytes()) return std::nullopt;
  int64_t used = 0;
  const bool version_1 = static_cast<bool>(std::ifstream(folder / "memory.usage_in_bytes") >> used);
  if (!version_1 && !(std::ifstream(folder / "memory.current") >> used)) return std::nullopt;
  for (const std::string list : {"active_file", "inactive_file"}) {
    used -= ReadField(folder / "memory.stat", version_1 ? "total_" + list : list).value_or(0);
  }
  return LessMargin(limit - used, limit);
}

std::optional<int64_t> ResidentBytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages)) return std::nullopt;
  return resident_pages * getpagesize();
}

int64_t NumOomKills() { return ReadField("/proc/vmstat", "oom_kill").value_or(0); }

}  // namespace lockstep
