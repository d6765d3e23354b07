// What the stand-ins for cuBLASLt and NCCL need from the one for the CUDA runtime.
//
// Each host thread has an emulated GPU of its own, as each rank's process has a real one. Its
// first call reads the machine from the environment:
//   LOCKSTEP_EMULATED_GPUS         how many there are (8); CUDA_VISIBLE_DEVICES picks by index
//   LOCKSTEP_EMULATED_ARCH         the compute capability (86, whose limits are the tightest)
//   LOCKSTEP_EMULATED_SMS          multiprocessors (4)
//   LOCKSTEP_EMULATED_MEMORY       bytes in all (4 GiB)
//   LOCKSTEP_EMULATED_FREE_MEMORY  bytes that other processes have left (all)
//   LOCKSTEP_EMULATED_DRIVER       such as 12040, or 0 for none (the toolkit's version)
//   LOCKSTEP_EMULATED_FAULT        "mma" makes the tensor cores give wrong sums (none)
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <string>

namespace lockstep::emulator {

// Queues `work` on a stream, or records it if the stream is being captured. It runs only when the
// host waits for it or asks about it, with device memory accessible, and is called again until it
// returns true. Each run of it, as each replay of a graph, starts from a fresh copy.
cudaError_t Enqueue(cudaStream_t stream, std::function<bool()> work);

bool IsCapturing(cudaStream_t stream);

// Whether all of it lies within one live allocation of this thread's device.
bool IsDeviceMemory(const void* data, size_t bytes);

// For what would be undefined behaviour or a hang on a GPU: prints the message and aborts.
[[noreturn]] void Fault(const std::string& message);

}  // namespace lockstep::emulator
