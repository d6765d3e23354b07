// What the CUDA module gives the worker. It is loaded at run time, so that one build also starts
// where there is no driver, and a CPU rank does not carry NVIDIA's libraries.
#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/cluster/world.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

// The one GPU that this process can see. The thread that opened it makes all calls to it.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual int64_t total_bytes() const = 0;
  virtual int64_t neighbours_bytes() const = 0;  // What other processes held when it was opened.

  // Collective. `job` and `world` must outlive the back end; this object need not.
  virtual absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const JobPlan& job,
                                                                 const EngineOptions& options,
                                                                 World& world) const = 0;
};

// Fails with kNotFound if there is no GPU, and otherwise if there is one that cannot be used.
using OpenGpuFunction = absl::StatusOr<std::unique_ptr<Gpu>> (*)();

inline constexpr char kCudaModule[] = "liblockstep_cuda.so";
inline constexpr char kOpenGpuSymbol[] = "lockstep_open_gpu";  // A const OpenGpuFunction.

}  // namespace lockstep
