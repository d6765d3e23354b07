// What the system says about memory at this moment. Any thread may ask.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace lockstep {

// The host's memory, or the lowest limit of the cgroups that this process is in.
int64_t HostLimitBytes();

// What this process can take without the host, or any cgroup that it is in, having to swap or to
// kill. Cached files count as free.
int64_t SpareHostBytes();

// The same for one cgroup, of either version. Unset if it has no limit below the host's memory.
std::optional<int64_t> SpareCgroupBytes(const std::filesystem::path& folder);

// This process's resident set.
std::optional<int64_t> ResidentBytes();

// Processes of this host that were killed for want of memory, its own or a cgroup's.
int64_t NumOomKills();

}  // namespace lockstep
