// What the CUDA module gives the worker. It is loaded at run time, so that one build also starts
// where there is no driver, and a CPU rank does not carry NVIDIA's libraries.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/backend/backend.h"
#include "worker/backend/gpu_facts.h"
#include "worker/backend/reducer.h"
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

  // For up to `max_count` values. Collective. No wait for a peer is longer than `timeout`.
  virtual absl::StatusOr<std::unique_ptr<Reducer>> CreateReducer(World& world, int max_count,
                                                                 absl::Duration timeout) const = 0;
};

struct CudaModule {
  CudaVersions (*versions)();

  // Both fail with kNotFound if there is no GPU, and otherwise if there is one that cannot be used.
  // The first makes no context, and so takes no memory.
  absl::StatusOr<GpuIdentity> (*identify)();
  absl::StatusOr<std::unique_ptr<Gpu>> (*open)();

  // Between any two GPUs of this host, by UUID.
  PeerPath (*peer_path)(const std::string& from, const std::string& to);
};

inline constexpr char kCudaModule[] = "liblockstep_cuda.so";
inline constexpr char kCudaModuleSymbol[] = "lockstep_cuda_module";  // A const CudaModule.

}  // namespace lockstep
