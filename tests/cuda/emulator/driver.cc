// CUDA's driver library: what GPUs there are, contexts, and virtual memory.
#include <cuda.h>

#include <atomic>
#include <cstdio>

#include "tests/cuda/emulator/gpu.h"

namespace lockstep::emulator {
namespace {

std::atomic<bool> is_initialized = false;

template <typename Body>
CUresult CallOnDevice(CUdevice device, Body body) {
  if (!is_initialized && Gpu::current == nullptr) return CUDA_ERROR_NOT_INITIALIZED;
  const Machine machine = Machine::FromEnvironment();
  if (device < 0 || device >= std::ssize(machine.visible_gpus)) return CUDA_ERROR_INVALID_DEVICE;
  body(machine);
  return CUDA_SUCCESS;
}

// These calls leave nothing for cudaGetLastError.
template <typename Body>
CUresult CallOnVirtualMemory(bool has_valid_arguments, Body body) {
  Gpu* gpu = Gpu::current;
  if (gpu == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (gpu->machine.granularity == 0) return CUDA_ERROR_NOT_SUPPORTED;
  const std::lock_guard lock(gpu->mutex);
  return has_valid_arguments ? body(gpu->virtual_memory) : CUDA_ERROR_INVALID_VALUE;
}

bool IsThisDevice(CUmemLocation location) {
  return Gpu::current && location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
         location.id == Gpu::current->ordinal;
}

bool IsPlainMemory(const CUmemAllocationProp& properties) {
  return properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && IsThisDevice(properties.location) &&
         properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE;
}

Span SpanOf(CUdeviceptr address, size_t bytes) {
  return {reinterpret_cast<std::byte*>(address), bytes};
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

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  *pStr = cudaGetErrorString(static_cast<cudaError_t>(error));  // The numbers are the same.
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
  return CallOnDevice(
      dev, [&](const Machine& machine) { std::snprintf(name, len, "%s", machine.name()); });
}

// cuda.h renames it to cuDeviceTotalMem_v2.
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice dev) {
  return CallOnDevice(dev, [&](const Machine& machine) { *bytes = machine.total_bytes; });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  if (attrib != CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) {
    Fault("cuDeviceGetAttribute is emulated for one attribute only");
  }
  return CallOnDevice(dev, [&](const Machine& machine) { *pi = machine.granularity != 0; });
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = reinterpret_cast<CUcontext>(Gpu::current);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  Gpu::current = reinterpret_cast<Gpu*>(ctx);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return CallOnVirtualMemory(IsPlainMemory(*prop), [&](VirtualMemory&) {
    *granularity = Gpu::current->machine.granularity;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr /*addr*/,
                             unsigned long long flags) {
  return CallOnVirtualMemory(flags == 0, [&](VirtualMemory& memory) {
    std::byte* data = nullptr;
    const CUresult result = memory.Reserve(size, alignment, data);
    *ptr = reinterpret_cast<CUdeviceptr>(data);
    return result;
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return CallOnVirtualMemory(true,
                             [&](VirtualMemory& memory) { return memory.Free(SpanOf(ptr, size)); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return CallOnVirtualMemory(flags == 0 && IsPlainMemory(*prop),
                             [&](VirtualMemory& memory) { return memory.Create(size, *handle); });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return CallOnVirtualMemory(true, [&](VirtualMemory& memory) { return memory.Release(handle); });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return CallOnVirtualMemory(offset == 0 && flags == 0, [&](VirtualMemory& memory) {
    return memory.Map(SpanOf(ptr, size), handle);
  });
}

// The page tables are written here, and they take device memory too.
CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  const bool is_valid = count == 1 && IsThisDevice(desc->location) &&
                        desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return CallOnVirtualMemory(is_valid, [&](VirtualMemory& memory) {
    if (Gpu::current->machine.fault == "page_tables" && memory.epoch() > 0) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return memory.SetAccess(SpanOf(ptr, size));
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  return CallOnVirtualMemory(
      true, [&](VirtualMemory& memory) { return memory.Unmap(SpanOf(ptr, size)); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace lockstep::emulator
