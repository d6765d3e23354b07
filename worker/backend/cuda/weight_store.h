#pragma once

#include <array>
#include <memory>
#include <span>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/base/thread_pool.h"
#include "worker/plan/job_plan.h"

namespace lockstep::cuda {

// A rank's weights in one allocation. Matrices are row-major and padded with zeros.
//
// They stream from the files through two pinned buffers: threads fill one while the other is
// copied.
class WeightStore {
 public:
  static absl::StatusOr<WeightStore> Create(const JobPlan& job, int rank, cudaStream_t stream);

  // As in Backend.
  PackedMatrix AllocateMatrix(int num_rows, int num_columns);
  absl::Status LoadRows(const MatrixSource& source, const PackedMatrix& matrix, int first_row);
  const float* LoadVector(std::span<const float> values);

  // What has been handed out. Once loading is finished, that is the whole allocation.
  int64_t used_bytes() const { return num_bytes_ - (free_end_ - free_begin_); }

  // Waits for the copies, and frees what only loading needs.
  absl::Status FinishLoading();

 private:
  absl::Status ReadRows(const MatrixSource& source, Range rows, std::byte* out);

  cudaStream_t stream_;
  DType dtype_;
  DeviceMemory memory_;
  int64_t num_bytes_;
  // Matrices are taken from the front, where they keep cuBLASLt's alignment; vectors from the back.
  int64_t free_begin_ = 0;
  int64_t free_end_;

  int64_t staging_bytes_;
  std::array<Staging, 2> staging_;  // The first is the next to be filled.
  std::unique_ptr<ThreadPool> readers_;
  absl::Status vector_status_;
};

}  // namespace lockstep::cuda
