#include "worker/backend/cuda/nccl_reducer.h"

#include <algorithm>
#include <optional>
#include <vector>

#include <absl/time/clock.h>

#include "kernels/types.h"
#include "worker/backend/cuda/nccl_comm.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/base/status.h"
#include "worker/plan/cuda_workspace.h"

namespace lockstep::cuda {
namespace {

class NcclReducer final : public Reducer {
 public:
  absl::Status Connect(World& world, int max_count, absl::Duration timeout) {
    RETURN_IF_ERROR(world.Agree(Allocate(max_count)));
    return comm_.emplace(stream_.get(), timeout).Connect(world, memory_.get());
  }

  std::string transport() const override { return "NCCL"; }
  int value_bytes() const override { return sizeof(uint16_t); }

  absl::StatusOr<absl::Duration> Sum(std::span<float> values, int num_rounds) override {
    std::vector<uint16_t> rounded(values.size());
    std::ranges::transform(values, rounded.begin(), FloatToBFloat16);
    const size_t bytes = rounded.size() * value_bytes();
    RETURN_IF_ERROR(ToStatus(cudaMemcpyAsync(memory_.get(), rounded.data(), bytes,
                                             cudaMemcpyHostToDevice, stream_.get()),
                             "copy"));
    RETURN_IF_ERROR(comm_->AwaitStream());

    const absl::Time start = absl::Now();
    for (int round = 0; round < num_rounds; ++round) {
      RETURN_IF_ERROR(comm_->AllReduce(memory_.get(), std::ssize(values), DType::kBFloat16));
    }
    RETURN_IF_ERROR(comm_->AwaitStream());
    const absl::Duration elapsed = absl::Now() - start;

    RETURN_IF_ERROR(
        ToStatus(cudaMemcpy(rounded.data(), memory_.get(), bytes, cudaMemcpyDeviceToHost), "copy"));
    std::ranges::transform(rounded, values.begin(), BFloat16ToFloat);
    return elapsed;
  }

 private:
  absl::Status Allocate(int max_count) {
    const int64_t bytes =
        std::max<int64_t>(max_count * value_bytes(), CudaWorkspace::kNcclCheckBytes);
    ASSIGN_OR_RETURN(stream_, CreateStream());
    ASSIGN_OR_RETURN(memory_, AllocateOnDevice(bytes, "messages"));
    return absl::OkStatus();
  }

  OwnedStream stream_;
  DeviceMemory memory_;
  std::optional<NcclComm> comm_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Reducer>> CreateNcclReducer(World& world, int max_count,
                                                           absl::Duration timeout) {
  auto reducer = std::make_unique<NcclReducer>();
  const absl::Status status = reducer->Connect(world, max_count, timeout);
  if (status.ok()) return reducer;
  std::ignore = reducer.release();  // Freeing would wait for a GPU that may be stuck.
  return status;
}

}  // namespace lockstep::cuda
