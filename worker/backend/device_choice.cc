#include "worker/backend/device_choice.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>

#include <absl/strings/match.h>

#include "worker/base/status.h"
#include "worker/cluster/host.h"

namespace lockstep {
namespace {

// Whether a display or 3D controller of NVIDIA's is on the PCI bus, with or without a driver.
bool HostHasNvidiaCard() {
  std::error_code no_bus;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", no_bus)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return false;
}

absl::StatusOr<const CudaModule*> OpenModuleAt(const std::string& path) {
  void* module = dlopen(path.c_str(), RTLD_NOW);
  void* functions = module ? dlsym(module, kCudaModuleSymbol) : nullptr;
  if (functions == nullptr) return absl::UnimplementedError(dlerror());
  return static_cast<const CudaModule*>(functions);
}

absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu() {
  ASSIGN_OR_RETURN(const CudaModule* cuda, LoadCudaModule());
  return cuda->open();
}

}  // namespace

absl::StatusOr<const CudaModule*> OpenCudaModule() {
  // One on LD_LIBRARY_PATH wins, as the emulator's does. An error names a file that was found by
  // its whole path.
  absl::StatusOr<const CudaModule*> cuda = OpenModuleAt(kCudaModule);
  if (!absl::StartsWith(cuda.status().message(), kCudaModule)) return cuda;
  const auto prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  return OpenModuleAt(prefix / "lib" / kCudaModule);
}

absl::StatusOr<const CudaModule*> LoadCudaModule() {
  if (const char* visible = std::getenv(kVisibleDevices); visible && *visible == '\0') {
    return absl::NotFoundError(absl::StrCat(kVisibleDevices, " names no GPU"));
  }
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    if (!HostHasNvidiaCard()) return absl::NotFoundError("there is no NVIDIA driver");
    return absl::UnimplementedError(
        "this host has an NVIDIA GPU but no libcuda.so.1; install the driver, or give the "
        "container its GPUs");
  }
  const absl::StatusOr<const CudaModule*> cuda = OpenCudaModule();
  if (cuda.ok()) return cuda;
  return absl::UnimplementedError(absl::StrCat(
      "this host has an NVIDIA driver, but the CUDA back end does not load (",
      cuda.status().message(),
      "); install the CUDA toolkit and NCCL and run scripts/build, or have it fetch them with "
      "LOCKSTEP_TOOLCHAIN=conda"));
}

bool MeansCpu(absl::StatusCode outcome) {
  return outcome == absl::StatusCode::kNotFound || outcome == absl::StatusCode::kUnimplemented;
}

absl::StatusOr<DeviceChoice> ChooseDevice(World& world, Device wanted) {
  using enum absl::StatusCode;
  if (wanted == Device::kCpu) return DeviceChoice{};
  absl::StatusOr<std::unique_ptr<Gpu>> gpu = OpenGpu();
  const std::vector<absl::StatusCode> outcomes = world.AllGatherValue(gpu.status().code());

  if (wanted == Device::kAuto && MeansCpu(outcomes[0])) {
    return DeviceChoice{
        .reason = absl::StrCat("--device auto chose the CPU: ", gpu.status().message()),
        .passes_over_a_gpu = outcomes[0] == kUnimplemented || HostHasNvidiaCard()};
  }
  if (outcomes[0] == kOk && std::ranges::count(outcomes, kNotFound) > 0) {
    const auto num_gpus = world.size() - std::ranges::count(outcomes, kNotFound);
    return InvalidArgument(world.size(), " ranks need a GPU each, but only ", num_gpus,
                           " can be seen; use -np ", num_gpus, ", or --device cpu");
  }
  if (const absl::Status status = world.Agree(gpu.status()); !status.ok()) {
    // kNotFound names no way out of its own, since with kAuto it is no fault.
    const char* joint = absl::IsNotFound(status) ? "; give the job a GPU, or" : "; or";
    return absl::Status(status.code(), absl::StrCat(status.message(), joint, " use --device cpu"));
  }
  return DeviceChoice{
      .gpu = *std::move(gpu),
      .reason = wanted == Device::kAuto ? "--device auto chose CUDA: each rank has a GPU" : ""};
}

}  // namespace lockstep
