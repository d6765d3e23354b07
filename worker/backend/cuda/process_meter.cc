#include "worker/backend/cuda/process_meter.h"

#include <unistd.h>

#include <algorithm>
#include <string>
#include <type_traits>

#include <absl/strings/escaping.h>

#include "worker/backend/cuda/shared_library.h"

namespace lockstep::cuda {
namespace {

constexpr char kNvml[] = "libnvidia-ml.so.1";
constexpr int kNvmlSuccess = 0;
constexpr unsigned kMaxProcesses = 256;

// NVML ignores CUDA_VISIBLE_DEVICES, so its indices are not CUDA's.
void* FindDevice(const cudaUUID_t& uuid) {
  auto* start = FindFunction<int()>(kNvml, "nvmlInit_v2");
  auto* find = FindFunction<int(const char*, void**)>(kNvml, "nvmlDeviceGetHandleByUUID");
  if (!start || !find || start() != kNvmlSuccess) return nullptr;

  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const int dash : {8, 13, 18, 23}) text.insert(dash, 1, '-');
  for (const char* kind : {"GPU-", "MIG-"}) {
    if (void* device; find((kind + text).c_str(), &device) == kNvmlSuccess) return device;
  }
  return nullptr;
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
