#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "worker/backend/gpu.h"
#include "worker/cluster/world.h"
#include "worker/plan/options.h"

namespace lockstep {

// Needs no GPU and no driver. An error holds the loader's own words.
absl::StatusOr<const CudaModule*> OpenCudaModule();

// The same, if this rank may have a GPU.
// kNotFound: there is no GPU for this rank. kUnimplemented: this installation cannot reach it.
absl::StatusOr<const CudaModule*> LoadCudaModule();

// Whether kAuto takes the CPU, if this is what came of rank 0's search for its GPU.
bool MeansCpu(absl::StatusCode outcome);

struct DeviceChoice {
  std::unique_ptr<Gpu> gpu;  // Null for the CPU.
  std::string reason;        // For rank 0's log; empty if the user chose.
  bool passes_over_a_gpu = false;
};

// With kAuto, rank 0's GPU or lack of one decides for all. Collective: all ranks get the same kind
// of device, or the same error.
absl::StatusOr<DeviceChoice> ChooseDevice(World& world, Device wanted);

}  // namespace lockstep
