// NVML: what each process holds of a GPU. The declarations and numbers follow nvml.h, which not
// every toolkit has, and on purpose share nothing with the back end's.
#include <atomic>
#include <string>

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>

#include "tests/cuda/emulator/gpu.h"

namespace lockstep::emulator {
namespace {

enum Return : int {
  kSuccess = 0,
  kUninitialized = 1,
  kNotFound = 6,
  kInsufficientSize = 7,
  kDriverNotLoaded = 9,
};

std::atomic<bool> is_initialized = false;

std::string UuidText(int card) {
  std::string bytes = absl::StrCat("gpu", card);
  bytes.resize(sizeof(cudaUUID_t));
  std::string text = absl::BytesToHexString(bytes);
  for (const int dash : {20, 16, 12, 8}) text.insert(dash, 1, '-');
  return absl::StrCat("GPU-", text);
}

}  // namespace

struct ProcessInfo {
  unsigned pid;
  unsigned long long used_gpu_memory;
  unsigned gpu_instance_id;
  unsigned compute_instance_id;
};

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() {
  if (Machine::FromEnvironment().fault == "no_nvml") return kDriverNotLoaded;
  is_initialized = true;
  return kSuccess;
}

// It finds only the card of the calling thread's context.
int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu** device) {
  if (!is_initialized) return kUninitialized;
  if (Gpu::current == nullptr || uuid != UuidText(Gpu::current->card->index())) return kNotFound;
  *device = Gpu::current;
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu* device, unsigned* count, ProcessInfo* infos) {
  const auto processes = device->card->BytesByProcess();
  if (std::exchange(*count, processes.size()) < processes.size()) return kInsufficientSize;
  const unsigned offset = device->machine.fault == "host_pids" ? 1 << 23 : 0;
  for (const auto& [pid, bytes] : processes) {
    *infos++ = {pid + offset, static_cast<unsigned long long>(bytes), ~0U, ~0U};
  }
  return kSuccess;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace lockstep::emulator
