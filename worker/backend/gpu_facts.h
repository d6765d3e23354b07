// What can be known about a GPU and its software without using it.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

struct GpuIdentity {
  std::string name;
  std::string uuid;         // As nvidia-smi -L prints it: "GPU-..." or "MIG-...".
  std::string pci_address;  // As sysfs names it.
};

// By a name such as "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
inline bool IsMigSlice(const std::string& name) { return name.find(" MIG ") != std::string::npos; }

// The GPU that one rank has found.
struct GpuClaim {
  std::string uuid;  // Empty if it has none.
  // NCCL_HOSTID. Ranks that differ in it pass for different hosts, and so may share a GPU.
  std::string nccl_host_id;
  std::string slurm_binding;  // See TaskEnvironment.
};

// Each is empty if it is unknown.
struct CudaVersions {
  std::string driver;       // "580.65.06"
  std::string driver_cuda;  // The newest CUDA that the driver supports.
  std::string cuda;         // The one that lockstep was built with.
  std::string nccl;
};

// How one GPU reaches another's memory. kNone leaves NCCL to copy through the host's.
enum class PeerPath : uint8_t { kUnknown, kNone, kPcie, kNvLink };

}  // namespace lockstep
