// The CUDA runtime: allocations and copies. When a copy waits, and for what, follows "API
// synchronization behavior" in cuda_runtime_api.h.
#include <cuda_runtime_api.h>

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/gpu.h"

namespace lockstep::emulator {
namespace {

enum class Place : uint8_t { kDevice, kPinned, kPageable };

struct Copy {
  void* target;
  size_t target_pitch;
  const void* source;
  size_t source_pitch;
  size_t width;
  size_t height;

  void Run() const {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(static_cast<std::byte*>(target) + row * target_pitch,
                  static_cast<const std::byte*>(source) + row * source_pitch, width);
    }
  }
};

Place PlaceOf(const Gpu& gpu, const void* data) {
  if (gpu.HasDeviceMemory(data, 1)) return Place::kDevice;
  return gpu.pinned_memory.Contains(data, 1) ? Place::kPinned : Place::kPageable;
}

bool Fits(const Gpu& gpu, const void* data, size_t bytes) {
  if (PlaceOf(gpu, data) == Place::kPageable) return data != nullptr;
  return gpu.HasDeviceMemory(data, bytes) || gpu.pinned_memory.Contains(data, bytes);
}

// CUDA may wait for the device before it frees, and does.
cudaError_t Free(Gpu& gpu, Heap& heap, void* data) {
  if (data == nullptr) return cudaSuccess;
  gpu.WaitForAll();
  if (!heap.Free(data)) return cudaErrorInvalidValue;
  gpu.allocations.erase(data);
  return cudaSuccess;
}

cudaError_t StartCopy(Gpu& gpu, Copy copy, cudaMemcpyKind kind, Stream& stream, bool is_async) {
  if (copy.width > copy.target_pitch || copy.width > copy.source_pitch) {
    return cudaErrorInvalidPitchValue;
  }
  if (copy.width == 0 || copy.height == 0) return cudaSuccess;
  if (!Fits(gpu, copy.target, (copy.height - 1) * copy.target_pitch + copy.width) ||
      !Fits(gpu, copy.source, (copy.height - 1) * copy.source_pitch + copy.width)) {
    return cudaErrorInvalidValue;
  }

  // Pointers that do not match the direction are "undefined behavior" (cudaMemcpy).
  const Place from = PlaceOf(gpu, copy.source);
  const Place to = PlaceOf(gpu, copy.target);
  const bool from_device = from == Place::kDevice;
  const bool to_device = to == Place::kDevice;
  const cudaMemcpyKind actual =
      from_device ? (to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
                  : (to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
  if (kind != cudaMemcpyDefault && kind != actual) return cudaErrorInvalidValue;
  const auto distance = std::abs(static_cast<const std::byte*>(copy.source) -
                                 static_cast<const std::byte*>(copy.target));
  if (std::cmp_less(distance, copy.width)) Fault("the two sides of a copy overlap");

  // A copy of pageable memory "might be synchronous", which no capture can be.
  if (from == Place::kPageable || to == Place::kPageable || actual == cudaMemcpyHostToHost) {
    if (stream.is_capturing()) return gpu.ForbidCapture();
  }

  // Pageable memory is staged at once, but reaches the device later even for cudaMemcpy.
  std::shared_ptr<std::byte[]> staging;
  if (from == Place::kPageable && to_device) {
    if (!is_async) gpu.Wait(Mark::EndOf(stream));
    staging.reset(new std::byte[copy.width * copy.height]);
    Copy{staging.get(), copy.width, copy.source, copy.source_pitch, copy.width, copy.height}.Run();
    copy.source = staging.get();
    copy.source_pitch = copy.width;
  }

  const cudaError_t error = gpu.Enqueue(stream, [copy, staging] {
    copy.Run();
    return true;
  });
  const bool waits = actual == cudaMemcpyHostToHost ||
                     (!is_async && !staging && actual != cudaMemcpyDeviceToDevice);
  if (error == cudaSuccess && waits) gpu.Wait(Mark::EndOf(stream));
  return error;
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Call([&](Gpu& gpu) {
    *free = gpu.card->FreeBytes();
    *total = gpu.machine.total_bytes;
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return CallOutsideCapture([&](Gpu& gpu) {
    *devPtr = nullptr;
    if (size == 0) return cudaSuccess;
    Charge charge = TakeMemory("malloc", size);
    if (!charge) return cudaErrorMemoryAllocation;
    *devPtr = gpu.device_memory.Allocate(size).span().data;
    gpu.allocations[*devPtr] = std::move(charge);
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* devPtr) {
  return CallOutsideCapture([&](Gpu& gpu) { return Free(gpu, gpu.device_memory, devPtr); });
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return CallOutsideCapture([&](Gpu& gpu) {
    *ptr = nullptr;
    if (size == 0) return cudaSuccess;
    const Buffer& buffer = gpu.pinned_memory.Allocate(size);
    buffer.SetAccessible(true);
    *ptr = buffer.span().data;
    return cudaSuccess;
  });
}

// What cuda_runtime.h's cudaMallocHost calls.
cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return cudaMallocHost(pHost, size);
}

cudaError_t cudaFreeHost(void* ptr) {
  return CallOutsideCapture([&](Gpu& gpu) { return Free(gpu, gpu.pinned_memory, ptr); });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  return CallOutsideCapture([&](Gpu& gpu) {
    return StartCopy(gpu, {dst, count, src, count, count, 1}, kind, gpu.Find(nullptr), false);
  });
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return Call([&](Gpu& gpu) {
    return StartCopy(gpu, {dst, dpitch, src, spitch, width, height}, kind, gpu.Find(stream), true);
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream);
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return Call([&](Gpu& gpu) {
    if (count == 0) return cudaSuccess;
    if (!gpu.HasDeviceMemory(devPtr, count)) return cudaErrorInvalidValue;
    return gpu.Enqueue(gpu.Find(stream), [=] {
      std::memset(devPtr, value, count);
      return true;
    });
  });
}

// It too is "asynchronous with respect to the host".
cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return CallOutsideCapture([&](Gpu&) { return cudaMemsetAsync(devPtr, value, count, nullptr); });
}

}  // extern "C"
}  // namespace lockstep::emulator
