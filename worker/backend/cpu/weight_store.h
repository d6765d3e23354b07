#pragma once

#include <span>
#include <utility>

#include <absl/status/status.h>

#include "worker/backend/backend.h"
#include "worker/base/arena.h"
#include "worker/base/thread_pool.h"

namespace lockstep {

// A rank's weights in one arena. Matrices are padded with zeros, and lie as kernels/cpu/panels.h
// and quantized_matrix.h say.
class WeightStore {
 public:
  // `dtype` is that of the matrices that are not quantized. `pool` must outlive the store.
  WeightStore(Arena memory, DType dtype, ThreadPool& pool)
      : memory_(std::move(memory)), dtype_(dtype), pool_(pool) {}

  // As in Backend.
  PackedMatrix AllocateMatrix(int num_rows, int num_columns, const Quantization& quantization);
  absl::Status LoadRows(const MatrixSource& source, const PackedMatrix& matrix, int first_row);
  absl::Status LoadQuantizedRows(const QuantizedSource& source, const PackedMatrix& matrix,
                                 int first_row);
  const float* LoadVector(std::span<const float> values);
  const int32_t* LoadIndices(std::span<const int32_t> indices);

  // What has been handed out. Once loading is finished, that is the whole arena.
  int64_t used_bytes() const { return memory_.bytes_taken(); }

  void FinishLoading() const;

 private:
  Arena memory_;
  const DType dtype_;
  ThreadPool& pool_;
};

}  // namespace lockstep
