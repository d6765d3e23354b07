// NVIDIA's management library, which sees all of a host's GPUs whatever CUDA_VISIBLE_DEVICES says.
// It may be missing, and so may its header.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "worker/backend/gpu_facts.h"

namespace lockstep::cuda {

inline constexpr char kNvml[] = "libnvidia-ml.so.1";
inline constexpr int kNvmlSuccess = 0;

// What follows "GPU-" or "MIG-".
std::string UuidDigits(const cudaUUID_t& uuid);

// Null if there is none.
void* FindNvmlDevice(const std::string& uuid);

std::string DriverRelease();

PeerPath FindPeerPath(const std::string& from_uuid, const std::string& to_uuid);

}  // namespace lockstep::cuda
