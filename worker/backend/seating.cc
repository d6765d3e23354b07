#include "worker/backend/seating.h"

#include <cstdlib>
#include <optional>
#include <vector>

#include <absl/strings/str_join.h>

#include "worker/backend/device_choice.h"
#include "worker/base/status.h"
#include "worker/cluster/host.h"
#include "worker/cluster/host_topology.h"
#include "worker/cluster/task_environment.h"

namespace lockstep {
namespace {

absl::StatusOr<GpuIdentity> IdentifyGpu(Device wanted) {
  if (wanted == Device::kCpu) return absl::NotFoundError("--device is cpu");
  ASSIGN_OR_RETURN(const CudaModule* cuda, LoadCudaModule());
  return cuda->identify();
}

std::vector<GpuClaim> GatherClaims(World& world, const GpuClaim& own) {
  std::vector<GpuClaim> claims(world.size());
  for (const auto field : {&GpuClaim::uuid, &GpuClaim::nccl_host_id, &GpuClaim::slurm_binding}) {
    const std::vector<std::string> values = world.AllGatherText(own.*field);
    for (int rank = 0; rank < world.size(); ++rank) claims[rank].*field = values[rank];
  }
  return claims;
}

}  // namespace

absl::Status CheckGpuClaims(std::span<const GpuClaim> claims) {
  if (claims.size() < 2 || claims[0].uuid.empty()) return absl::OkStatus();
  for (size_t rank = 0; rank < claims.size(); ++rank) {
    const GpuClaim& claim = claims[rank];
    if (claim.uuid.empty() && !claim.slurm_binding.empty()) {
      return InvalidArgument(
          "rank ", rank, " finds no GPU, because Slurm's ", claim.slurm_binding,
          " hides each task's GPUs from the others, which also breaks NCCL; ask ",
          "for --gpus-per-node=N instead, with no --gpu-bind");
    }
    if (claim.uuid.starts_with("MIG-")) {
      return InvalidArgument("rank ", rank, " has a MIG slice (", claim.uuid,
                             "), and NCCL does not join those; use whole GPUs, or -np 1");
    }
    for (size_t other = 0; other < rank && !claim.uuid.empty(); ++other) {
      if (claims[other].uuid != claim.uuid || claims[other].nccl_host_id != claim.nccl_host_id) {
        continue;
      }
      return InvalidArgument("ranks ", other, " and ", rank, " are both on ", claim.uuid,
                             ", and NCCL needs a GPU for each; name every GPU once in ",
                             kVisibleDevices, ", or start fewer ranks");
    }
  }
  return absl::OkStatus();
}

Seat TakeSeat(World& world, Device wanted) {
  Seat seat = {.gpu = IdentifyGpu(wanted), .unpinning_advice = AdviceIfPinned()};
  const absl::StatusCode first = world.AllGatherValue(seat.gpu.status().code())[0];
  seat.job_uses_gpus = wanted == Device::kCuda || !MeansCpu(first);
  seat.claim = {.nccl_host_id = std::string(absl::NullSafeStringView(std::getenv("NCCL_HOSTID"))),
                .slurm_binding = TaskEnvironment::OfThisProcess().gpu_binding};
  std::optional<int> gpu_node;
  if (seat.job_uses_gpus && seat.gpu.ok()) {
    seat.claim.uuid = seat.gpu->uuid;
    gpu_node = NodeOfPciDevice(seat.gpu->pci_address);
  } else if (!absl::IsNotFound(seat.gpu.status())) {
    seat.claim.slurm_binding.clear();  // It is not to blame.
  }
  SettleOnHost(world, seat.job_uses_gpus, gpu_node);
  return seat;
}

absl::StatusOr<std::string> CheckSeats(World& world, const Seat& seat) {
  RETURN_IF_ERROR(CheckGpuClaims(GatherClaims(world, seat.claim)));
  const std::vector<std::string> advice = world.AllGatherText(seat.unpinning_advice);
  std::vector<int> pinned;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (!advice[rank].empty()) pinned.push_back(rank);
  }
  if (pinned.empty()) return "";
  return absl::StrCat(pinned.size() == 1 ? "rank " : "ranks ", absl::StrJoin(pinned, ", "),
                      pinned.size() == 1 ? " is" : " are each",
                      " pinned to one core, though the host has more; ", advice[pinned[0]]);
}

}  // namespace lockstep
