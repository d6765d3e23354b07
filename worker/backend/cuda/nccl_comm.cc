#include "worker/backend/cuda/nccl_comm.h"

#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>

#include "worker/base/status.h"
#include "worker/base/wait.h"

namespace lockstep::cuda {
namespace {

absl::Status NcclError(ncclResult_t result, ncclComm_t comm) {
  if (result == ncclSuccess) return absl::OkStatus();
  const std::string detail = absl::StrReplaceAll(ncclGetLastError(comm), {{"\n", " "}});
  // NCCL has no code for this, but quotes CUDA's words.
  if (result == ncclUnhandledCudaError && absl::StrContains(detail, "out of memory")) {
    return DoesNotFit("NCCL's buffers");
  }
  return absl::InternalError(
      absl::StrCat("NCCL failed: ", ncclGetErrorString(result), " (", detail, ")", kNcclAdvice));
}

absl::Status TimedOut(absl::string_view what, absl::Duration timeout) {
  return absl::DeadlineExceededError(absl::StrCat(what, " within ", absl::FormatDuration(timeout),
                                                  " (--distributed-timeout-seconds)", kNcclAdvice));
}

ncclDataType_t ToNccl(DType dtype) { return dtype == DType::kFloat32 ? ncclFloat32 : ncclBfloat16; }

}  // namespace

absl::Status NcclComm::Connect(World& world, std::byte* scratch) {
  rank_ = world.rank();
  num_ranks_ = world.size();
  if (num_ranks_ == 1) return absl::OkStatus();

  ncclUniqueId id = {};
  RETURN_IF_ERROR(world.Agree(NcclError(rank_ == 0 ? ncclGetUniqueId(&id) : ncclSuccess, nullptr)));
  id = world.AllGatherValue(id)[0];

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  const ncclResult_t started = ncclCommInitRankConfig(&comm, num_ranks_, id, rank_, &config);
  comm_.reset(comm);
  RETURN_IF_ERROR(world.Agree(Finish(started)));
  return CheckValues(scratch);
}

// In each check a rank fills in its own share of a pattern, and the collective must complete it.
absl::Status NcclComm::CheckValues(std::byte* scratch) {
  const auto check = [&]<typename T>(int count, auto owner_of, T (*element)(float),
                                     auto collective) {
    std::vector<T> pattern(count);
    std::vector<T> values(count);
    for (int i = 0; i < count; ++i) {
      pattern[i] = element(static_cast<float>(1 + i % 251));
      if (owner_of(i) == rank_) values[i] = pattern[i];
    }
    const size_t bytes = count * sizeof(T);
    RETURN_IF_ERROR(ToStatus(
        cudaMemcpyAsync(scratch, values.data(), bytes, cudaMemcpyHostToDevice, stream_), "copy"));
    RETURN_IF_ERROR(collective());
    RETURN_IF_ERROR(AwaitStream());  // First, since a copy to pageable memory waits with no limit.
    RETURN_IF_ERROR(
        ToStatus(cudaMemcpy(values.data(), scratch, bytes, cudaMemcpyDeviceToHost), "copy"));
    if (values == pattern) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("NCCL's collectives gave wrong values", kNcclAdvice));
  };
  // NCCL takes other paths for a prefill's megabytes than for a decode step's kilobytes.
  for (const int count : {1 << 10, 1 << 20}) {
    RETURN_IF_ERROR(check(
        count, [&](int i) { return i % num_ranks_; }, FloatToBFloat16,
        [&] { return AllReduce(scratch, count, DType::kBFloat16); }));
  }
  constexpr int kPart = 256;
  return check(
      kPart * num_ranks_, [](int i) { return i / kPart; }, +[](float value) { return value; },
      [&] {
        return AllGather(scratch + rank_ * kPart * sizeof(float), scratch, kPart, DType::kFloat32);
      });
}

absl::Status NcclComm::AllReduce(void* data, int64_t count, DType dtype) {
  if (!comm_) return absl::OkStatus();
  return Finish(ncclAllReduce(data, data, count, ToNccl(dtype), ncclSum, comm_.get(), stream_));
}

absl::Status NcclComm::AllGather(const void* own, void* all, int64_t count, DType dtype) {
  if (!comm_) return absl::OkStatus();
  return Finish(ncclAllGather(own, all, count, ToNccl(dtype), comm_.get(), stream_));
}

absl::Status NcclComm::BroadcastFromRankZero(void* data, int64_t bytes) {
  if (!comm_) return absl::OkStatus();
  return Finish(ncclBroadcast(data, data, bytes, ncclUint8, 0, comm_.get(), stream_));
}

// Until a call has left the state of being in progress, its kernel may not be on the stream yet.
absl::Status NcclComm::Finish(ncclResult_t result) const {
  const absl::Time deadline = absl::Now() + timeout_;
  if (result == ncclInProgress || result == ncclSuccess) {
    WaitUntil([&] { return (result = State()) != ncclInProgress || absl::Now() > deadline; });
  }
  if (result == ncclInProgress) return TimedOut("NCCL did not connect the ranks", timeout_);
  return NcclError(result, comm_.get());
}

ncclResult_t NcclComm::State() const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = comm_ ? ncclCommGetAsyncError(comm_.get(), &state) : ncclSuccess;
  return result == ncclSuccess ? state : result;
}

absl::Status NcclComm::Await(absl::FunctionRef<cudaError_t()> query, absl::Duration timeout) const {
  const absl::Time deadline = absl::Now() + timeout;
  cudaError_t progress = cudaErrorNotReady;
  ncclResult_t state = ncclSuccess;
  WaitUntil([&] {
    progress = query();
    state = State();
    return progress != cudaErrorNotReady || state != ncclSuccess || absl::Now() > deadline;
  });
  cudaGetLastError();  // A "not ready" may stay there, and be taken for the next launch's error.
  RETURN_IF_ERROR(NcclError(state, comm_.get()));
  if (progress == cudaErrorNotReady) return TimedOut("the GPUs did not answer", timeout);
  return ToStatus(progress, "run a step");
}

absl::Status NcclComm::AwaitStream() const {
  return Await([&] { return cudaStreamQuery(stream_); }, timeout_);
}

}  // namespace lockstep::cuda
