#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep::cuda {

// What the driver charges to this process on one GPU, as nvidia-smi shows it. CUDA itself knows
// only the whole device's use, which neighbours change at any moment; so this asks NVML. Any thread
// may read it.
class ProcessMeter {
 public:
  ProcessMeter() = default;
  // This process must have a context on `gpu`.
  explicit ProcessMeter(const cudaDeviceProp& gpu);

  // Unset if there is no NVML, or it does not show which process this is.
  std::optional<int64_t> Read() const;

 private:
  // nvmlProcessInfo_v2_t. Not every toolkit comes with nvml.h.
  struct Process {
    uint32_t pid;
    int64_t bytes;  // -1 if unknown.
    uint32_t mig_instances[2];
  };

  std::vector<Process> ListProcesses() const;

  int (*list_)(void* device, unsigned* count, Process* processes) = nullptr;
  void* device_ = nullptr;
  uint32_t pid_ = 0;  // As NVML knows it.
};

}  // namespace lockstep::cuda
