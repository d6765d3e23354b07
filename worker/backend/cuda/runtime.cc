#include "worker/backend/cuda/runtime.h"

#include "worker/base/sizes.h"
#include "worker/base/status.h"

namespace lockstep::cuda {

absl::Status ToStatus(cudaError_t error, absl::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (error == cudaErrorMemoryAllocation) return DoesNotFit(absl::StrCat("CUDA to ", action));
  return absl::InternalError(
      absl::StrCat("CUDA failed to ", action, ": ", cudaGetErrorString(error)));
}

absl::Status DoesNotFit(absl::string_view what) {
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  return absl::OutOfRangeError(absl::StrCat(
      "the model does not fit: the GPU now has ", FormatBytes(static_cast<int64_t>(free)),
      " free, too little for ", what, "; stop what else uses it, or lower --max-model-len"));
}

absl::StatusOr<DeviceMemory> AllocateOnDevice(int64_t bytes, absl::string_view purpose) {
  void* memory = nullptr;
  const cudaError_t error = cudaMalloc(&memory, bytes);
  if (error == cudaErrorMemoryAllocation) {
    return DoesNotFit(absl::StrCat(FormatBytes(bytes), " of ", purpose));
  }
  RETURN_IF_ERROR(ToStatus(error, "allocate memory"));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

absl::StatusOr<PinnedMemory> AllocatePinned(int64_t bytes, absl::string_view advice) {
  void* memory = nullptr;
  if (const cudaError_t error = cudaMallocHost(&memory, bytes); error != cudaSuccess) {
    return absl::Status(error == cudaErrorMemoryAllocation ? absl::StatusCode::kOutOfRange
                                                           : absl::StatusCode::kInternal,
                        absl::StrCat("CUDA failed to pin ", FormatBytes(bytes),
                                     " of host memory: ", cudaGetErrorString(error), advice));
  }
  return PinnedMemory(static_cast<std::byte*>(memory));
}

absl::StatusOr<OwnedStream> CreateStream() {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
  return OwnedStream(stream);
}

absl::StatusOr<Staging> Staging::Create(int64_t bytes) {
  Staging staging;
  ASSIGN_OR_RETURN(staging.memory, AllocatePinned(bytes, ""));
  cudaEvent_t event = nullptr;
  RETURN_IF_ERROR(
      ToStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event"));
  staging.done.reset(event);
  return staging;
}

}  // namespace lockstep::cuda
