#pragma once

#include <cstddef>

#include <absl/status/status.h>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/matmul.h"
#include "worker/backend/backend.h"
#include "worker/backend/cuda/blas.h"
#include "worker/backend/cuda/kernel_choice.h"
#include "worker/backend/cuda/multiplier.h"
#include "worker/backend/cuda/nccl_comm.h"
#include "worker/backend/cuda/step_inputs.h"
#include "worker/plan/cuda_workspace.h"

namespace lockstep::cuda {

// What the operations run on. It is all someone else's.
struct OperationContext {
  const JobPlan& job;
  int rank;
  const CudaWorkspace& layout;
  std::byte* workspace;
  std::byte* cache;
  cudaStream_t stream;
  const Blas* blas;
  NcclComm& comm;
  KernelChoice kernels;
  int num_multiprocessors;
  uint32_t* mark;  // Pinned. The device counts a step's blocks in it as it finishes them.
};

// Turns the decoder's operations into launches on one stream. Except in PickTiles it never waits,
// and it neither allocates nor reads device memory, so all of a step after BeginStep can be
// captured in a graph.
class CudaOperations final : public Operations {
 public:
  explicit CudaOperations(const OperationContext& context);

  // Enters an uploaded step in the tables, and makes it the one that operations act on.
  void BeginStep(const StepShape& shape);

  TokenTable history() const { return history_; }
  void set_stopwatch(Stopwatch* stopwatch) { stopwatch_ = stopwatch; }

  absl::Status PickTiles(int64_t cache_bytes) { return multiplier_.PickTiles(cache_bytes); }
  void RunProductsAtEverySize() { status_.Update(multiplier_.RunAtEverySize()); }

  // The first failure of any operation. Once there is one, no more collectives are started.
  const absl::Status& status() const { return status_; }

  void Embed(const Embedding& embedding, Norm next) override;
  void MatMul(Buffer in, const Linear& linear, Buffer out) override;
  void MatMulActivate(Buffer in, const Linear& gate, const Linear& up, Buffer out) override;
  void Attend(Buffer qkv, const AttentionLayer& layer, Buffer out) override;
  void MatMulReduce(Buffer in, const Linear& linear, const BlockEnd& end) override;
  void ReadOut(Buffer in, const Linear& head) override;

 private:
  template <typename T>
  T* At(int64_t offset) const {
    return cuda::At<T>(c_.workspace, offset);
  }
  bool StartsEarly() const { return c_.kernels.start_early && shape_.is_decode; }
  Matrix MatrixOf(Buffer buffer) const;
  KvCache CacheOf(int layer) const;

  Matrix InputOf(Buffer in, const Linear& linear);
  Matrix Reorder(Matrix in, int num_rows, const Linear& linear);
  void Gather(Buffer buffer, Matrix own, const int32_t* order, Matrix out);

  MatMulParams Product(Matrix in, const Linear& linear, Matrix out) const;
  void Multiply(const MatMulParams& product) { status_.Update(multiplier_.Multiply(product)); }
  void Reduce();
  void SwitchToCollectives();
  void EndBlock(const BlockEnd& end, bool starts_residual);
  void ReadOutTile(Matrix hidden, const Linear& head, Range readouts);

  const OperationContext c_;
  const CudaWorkspace& layout_;
  const Shard& shard_;
  const DType dtype_;
  const RowInput* const rows_;
  const TokenTable history_;
  const Matrix partial_;

  Multiplier multiplier_;
  StepShape shape_;
  uint32_t num_blocks_ = 0;  // Of this step, so far.
  absl::Status status_;
  Stopwatch* stopwatch_ = nullptr;
};

}  // namespace lockstep::cuda
