#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

struct HostGpu {
  std::string name;
  int64_t total_bytes;
};

// The GPUs that ranks started from here would take, in order. There are none without a working
// driver and CUDA back end; a worker says which is missing. It creates no context, so it cannot see
// what neighbours hold. It forks: call it before there are other threads.
std::vector<HostGpu> FindHostGpus();

}  // namespace lockstep
