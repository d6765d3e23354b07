// What the system says about memory at this moment. Any thread may ask.
#pragma once

#include <cstdint>
#include <optional>

namespace lockstep {

// What this process can take without the host, or any cgroup that it is in, having to swap or to
// kill. Cached files count as free.
int64_t SpareHostBytes();

// This process's resident set.
std::optional<int64_t> ResidentBytes();

}  // namespace lockstep
