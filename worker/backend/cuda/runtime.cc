#include "worker/backend/cuda/runtime.h"

#include "worker/base/sizes.h"
#include "worker/base/status.h"

namespace lockstep::cuda {

absl::Status ToStatus(cudaError_t error, absl::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("CUDA failed to ", action, ": ", cudaGetErrorString(error)));
}

absl::StatusOr<DeviceMemory> AllocateOnDevice(int64_t bytes, absl::string_view purpose) {
  void* memory = nullptr;
  const cudaError_t error = cudaMalloc(&memory, bytes);
  if (error == cudaErrorMemoryAllocation) {
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    return absl::OutOfRangeError(
        absl::StrCat("the GPU has ", FormatBytes(static_cast<int64_t>(free)),
                     " free, too little for ", FormatBytes(bytes), " of ", purpose,
                     "; stop what else uses it, or lower --kv-cache-memory-bytes"));
  }
  RETURN_IF_ERROR(ToStatus(error, "allocate memory"));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

absl::StatusOr<OwnedStream> CreateStream() {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
  return OwnedStream(stream);
}

absl::StatusOr<Staging> Staging::Create(int64_t bytes) {
  Staging staging;
  void* memory = nullptr;
  RETURN_IF_ERROR(ToStatus(cudaMallocHost(&memory, bytes), "pin host memory"));
  staging.memory.reset(static_cast<std::byte*>(memory));
  cudaEvent_t event = nullptr;
  RETURN_IF_ERROR(
      ToStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event"));
  staging.done.reset(event);
  return staging;
}

}  // namespace lockstep::cuda
