#pragma once

#include <array>
#include <memory>
#include <span>

#include <absl/status/statusor.h>

#include "kernels/cuda/quantized_layout.h"
#include "worker/backend/backend.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/base/thread_pool.h"
#include "worker/plan/job_plan.h"

namespace lockstep::cuda {

// A rank's weights in one allocation. Matrices are padded with zeros; floats are row-major, and
// quantized ones lie as kernels/cuda/quantized_layout.h says.
//
// They stream from the files through two pinned buffers: threads fill one while the other is
// copied.
class WeightStore {
 public:
  static absl::StatusOr<WeightStore> Create(const JobPlan& job, int rank, cudaStream_t stream);

  // As in Backend.
  PackedMatrix AllocateMatrix(int num_rows, int num_columns, const Quantization& quantization);
  absl::Status LoadRows(const MatrixSource& source, const PackedMatrix& matrix, int first_row);
  absl::Status LoadQuantizedRows(const QuantizedSource& source, const PackedMatrix& matrix,
                                 int first_row);
  const float* LoadVector(std::span<const float> values);
  const int32_t* LoadIndices(std::span<const int32_t> indices);

  // What has been handed out. Once loading is finished, that is the whole allocation.
  int64_t used_bytes() const { return num_bytes_ - (free_end_ - free_begin_); }

  // Waits for the copies, and frees what only loading needs.
  absl::Status FinishLoading();

 private:
  absl::Status ReadRows(const MatrixSource& source, Range rows, std::byte* out);
  absl::Status ReadStrips(const QuantizedSource& source, Range rows, const QuantizedMatrix& out);
  // Calls `stage` with free pinned memory, for it to fill and to queue copies from.
  absl::Status WithStaging(absl::FunctionRef<absl::Status(std::byte*)> stage);
  std::byte* LoadWords(const void* words, size_t count);

  cudaStream_t stream_;
  DType dtype_;
  DeviceMemory memory_;
  int64_t num_bytes_;
  // Matrices are taken from the front, and vectors from the back.
  int64_t free_begin_ = 0;
  int64_t free_end_;

  int64_t staging_bytes_;
  std::array<Staging, 2> staging_;  // The first is the next to be filled.
  std::unique_ptr<ThreadPool> readers_;
  absl::Status vector_status_;
};

}  // namespace lockstep::cuda
