// The CUDA runtime's errors as a Status, and its handles with owners.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace lockstep::cuda {

// "CUDA failed to ACTION: reason", or DoesNotFit.
absl::Status ToStatus(cudaError_t error, absl::string_view action);

// The kOutOfRange for memory that the plan found free, and a neighbour has taken since.
absl::Status DoesNotFit(absl::string_view what);

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using DeviceMemory = Owned<std::byte*, cudaFree>;
using PinnedMemory = Owned<std::byte*, cudaFreeHost>;
using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;
using OwnedGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// `purpose` names the memory in the error.
absl::StatusOr<DeviceMemory> AllocateOnDevice(int64_t bytes, absl::string_view purpose);
// `advice` follows the error.
absl::StatusOr<PinnedMemory> AllocatePinned(int64_t bytes, absl::string_view advice);
absl::StatusOr<OwnedStream> CreateStream();

// Pinned memory, and an event to mark when the device has finished with it.
struct Staging {
  static absl::StatusOr<Staging> Create(int64_t bytes);

  PinnedMemory memory;
  OwnedEvent done;
};

template <typename T>
T* At(std::byte* base, int64_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

}  // namespace lockstep::cuda
