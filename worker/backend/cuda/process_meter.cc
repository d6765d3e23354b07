#include "worker/backend/cuda/process_meter.h"

#include <unistd.h>

#include <type_traits>

#include "worker/backend/cuda/nvml.h"
#include "worker/backend/cuda/shared_library.h"

namespace lockstep::cuda {
namespace {

constexpr unsigned kMaxProcesses = 256;

void* FindDevice(const cudaUUID_t& uuid) {
  void* whole = FindNvmlDevice("GPU-" + UuidDigits(uuid));
  return whole ? whole : FindNvmlDevice("MIG-" + UuidDigits(uuid));
}

}  // namespace

ProcessMeter::ProcessMeter(const cudaDeviceProp& gpu)
    : list_(FindFunction<std::remove_pointer_t<decltype(list_)>>(
          kNvml, "nvmlDeviceGetComputeRunningProcesses_v3")),
      device_(FindDevice(gpu.uuid)) {
  // In a container, some drivers give the host's pids. But a GPU's only process must be this one.
  const std::vector<Process> processes = ListProcesses();
  pid_ = processes.size() == 1 ? processes[0].pid : getpid();
}

std::optional<int64_t> ProcessMeter::Read() const {
  std::vector<Process> ours = ListProcesses();
  std::erase_if(ours, [&](const Process& process) { return process.pid != pid_; });
  if (ours.size() != 1 || ours[0].bytes <= 0) return std::nullopt;
  return ours[0].bytes;
}

std::vector<ProcessMeter::Process> ProcessMeter::ListProcesses() const {
  std::vector<Process> processes(kMaxProcesses);
  unsigned count = kMaxProcesses;
  if (!list_ || !device_ || list_(device_, &count, processes.data()) != kNvmlSuccess) return {};
  processes.resize(count);
  return processes;
}

}  // namespace lockstep::cuda
