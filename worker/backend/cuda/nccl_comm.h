#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "kernels/types.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/cluster/world.h"

namespace lockstep::cuda {

inline constexpr char kNcclAdvice[] =
    "; NCCL_DEBUG=INFO shows more, and NCCL_P2P_DISABLE=1 avoids a broken path between GPUs";

// The ranks' collectives, on one stream. In a world of one they do nothing.
//
// The communicator is non-blocking: NCCL's blocking calls wait for ever for a peer that is gone.
class NcclComm {
 public:
  NcclComm(cudaStream_t stream, absl::Duration timeout) : stream_(stream), timeout_(timeout) {}

  // Joins the other ranks, and checks the values that collectives give: a broken path between GPUs
  // can freeze or scramble them with no error. `scratch` is CudaWorkspace::kNcclCheckBytes of
  // device memory. Collective.
  absl::Status Connect(World& world, std::byte* scratch);

  absl::Status AllReduce(void* data, int64_t count, DType dtype);
  // `all` has a part of `count` for each rank. `own` is this rank's, or else lies outside `all`.
  absl::Status AllGather(const void* own, void* all, int64_t count, DType dtype);
  absl::Status BroadcastFromRankZero(void* data, int64_t bytes);

  // Polls `query` (of an event or a stream) until it succeeds or fails, NCCL fails, or time is up.
  absl::Status Await(absl::FunctionRef<cudaError_t()> query, absl::Duration timeout) const;
  absl::Status AwaitStream() const;

 private:
  absl::Status CheckValues(std::byte* scratch);
  absl::Status Finish(ncclResult_t result) const;
  ncclResult_t State() const;

  cudaStream_t stream_;
  absl::Duration timeout_;
  int rank_ = 0;
  int num_ranks_ = 1;
  // Its graphs must be gone first, and the peers must be on their way out too.
  Owned<ncclComm_t, ncclCommAbort> comm_;
};

}  // namespace lockstep::cuda
