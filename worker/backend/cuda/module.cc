// The CUDA module's one entry point.

#include <nccl.h>

#include <algorithm>

#include <absl/strings/str_format.h>

#include "kernels/cuda/step.h"
#include "worker/backend/cuda/cuda_backend.h"
#include "worker/backend/cuda/nccl_reducer.h"
#include "worker/backend/cuda/nvml.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/backend/gpu.h"
#include "worker/base/status.h"

namespace lockstep::cuda {
namespace {

// For a context that cannot be measured. Too little would refuse plans that fit, while too much
// only puts a refusal off until an allocation fails.
constexpr int64_t kLargeContextBytes = 768 << 20;

std::string VersionText(int version) {
  return absl::StrFormat("%d.%d", version / 1000, version % 1000 / 10);
}

absl::Status CheckDriver() {
  int num_gpus = 0;
  const cudaError_t error = cudaGetDeviceCount(&num_gpus);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (error == cudaErrorNoDevice || error == cudaErrorStubLibrary || driver == 0) {
    return absl::NotFoundError("the NVIDIA driver shows no GPU");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver supports CUDA ", VersionText(driver),
                     ", but lockstep was built with ", VersionText(CUDART_VERSION),
                     "; upgrade the driver, or build with a toolkit that is no newer"));
  }
  return ToStatus(error, "start");
}

class CudaGpu final : public Gpu {
 public:
  absl::Status Open() {
    RETURN_IF_ERROR(CheckDriver());
    RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties_, 0), "describe the GPU"));
    if (properties_.major < 8) {
      return absl::FailedPreconditionError(
          absl::StrCat(properties_.name, " is sm_", architecture(),
                       "; lockstep needs sm_80 (an A100) or newer"));
    }
    const cudaError_t error = cudaSetDevice(0);
    if (error == cudaErrorMemoryAllocation) {
      return absl::OutOfRangeError(absl::StrCat(
          properties_.name, " has no free memory even for a context; stop what else uses it"));
    }
    RETURN_IF_ERROR(ToStatus(error, "open the GPU"));
    RETURN_IF_ERROR(CheckKernelsLoad());
    meter_ = ProcessMeter(properties_);
    return MeasureNeighbours();
  }

  int64_t total_bytes() const override { return total_bytes_; }
  int64_t neighbours_bytes() const override { return neighbours_bytes_; }

  absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const JobPlan& job,
                                                         const EngineOptions& options,
                                                         World& world) const override {
    return CreateCudaBackend(job, options, properties_, meter_, world);
  }

  absl::StatusOr<std::unique_ptr<Reducer>> CreateReducer(World& world, int max_count,
                                                         absl::Duration timeout) const override {
    return CreateNcclReducer(world, max_count, timeout);
  }

 private:
  int architecture() const { return properties_.major * 10 + properties_.minor; }

  absl::Status CheckKernelsLoad() const {
    BeginStep({}, nullptr);  // An empty step.
    const cudaError_t error = cudaGetLastError();
    if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorUnsupportedPtxVersion) {
      return ToStatus(error, "launch a kernel");
    }
    return absl::FailedPreconditionError(
        absl::StrCat("this build has no kernels for ", properties_.name,
                     "; run scripts/build -DCMAKE_CUDA_ARCHITECTURES=", architecture()));
  }

  // Our own context is left out, since the plan counts it as overhead.
  absl::Status MeasureNeighbours() {
    size_t free = 0;
    size_t total = 0;
    RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free, &total), "measure memory"));
    total_bytes_ = static_cast<int64_t>(total);
    const int64_t ours = meter_.Read().value_or(kLargeContextBytes);
    neighbours_bytes_ = std::max<int64_t>(total_bytes_ - static_cast<int64_t>(free) - ours, 0);
    return absl::OkStatus();
  }

  cudaDeviceProp properties_;
  ProcessMeter meter_;
  int64_t total_bytes_ = 0;
  int64_t neighbours_bytes_ = 0;
};

absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu() {
  auto gpu = std::make_unique<CudaGpu>();
  RETURN_IF_ERROR(gpu->Open());
  return gpu;
}

absl::StatusOr<GpuIdentity> IdentifyGpu() {
  RETURN_IF_ERROR(CheckDriver());
  cudaDeviceProp gpu;
  RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&gpu, 0), "describe the GPU"));
  return GpuIdentity{.name = gpu.name,
                     .uuid = (IsMigSlice(gpu.name) ? "MIG-" : "GPU-") + UuidDigits(gpu.uuid),
                     .pci_address = absl::StrFormat("%04x:%02x:%02x.0", gpu.pciDomainID,
                                                    gpu.pciBusID, gpu.pciDeviceID)};
}

CudaVersions Versions() {
  int driver = 0;
  int nccl = 0;
  cudaDriverGetVersion(&driver);
  ncclGetVersion(&nccl);
  return {.driver = DriverRelease(),
          .driver_cuda = driver == 0 ? "" : VersionText(driver),
          .cuda = VersionText(CUDART_VERSION),
          .nccl = absl::StrFormat("%d.%d.%d", nccl / 10000, nccl / 100 % 100, nccl % 100)};
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const CudaModule lockstep_cuda_module = {
    Versions, IdentifyGpu, OpenGpu, FindPeerPath};

}  // namespace lockstep::cuda
