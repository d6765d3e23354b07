// libcuda.so.1, for programs that load it by name to ask what GPUs there are.
#include <cuda.h>

#include <atomic>
#include <cstdio>

#include "tests/cuda/emulator/machine.h"

namespace lockstep::emulator {
namespace {

std::atomic<bool> is_initialized = false;

template <typename Body>
CUresult CallOnDevice(CUdevice device, Body body) {
  if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
  const Machine machine = Machine::FromEnvironment();
  if (device < 0 || device >= std::ssize(machine.visible_gpus)) return CUDA_ERROR_INVALID_DEVICE;
  body(machine);
  return CUDA_SUCCESS;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

CUresult cuInit(unsigned Flags) {
  if (Flags != 0) return CUDA_ERROR_INVALID_VALUE;
  const Machine machine = Machine::FromEnvironment();
  if (machine.driver_version == 0 || machine.visible_gpus.empty()) return CUDA_ERROR_NO_DEVICE;
  is_initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return CallOnDevice(
      0, [&](const Machine& machine) { *count = static_cast<int>(machine.visible_gpus.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return CallOnDevice(ordinal, [&](const Machine&) { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  return CallOnDevice(dev, [&](const Machine&) { std::snprintf(name, len, "%s", Machine::kName); });
}

// cuda.h renames it to cuDeviceTotalMem_v2.
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice dev) {
  return CallOnDevice(dev, [&](const Machine& machine) { *bytes = machine.total_bytes; });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace lockstep::emulator
