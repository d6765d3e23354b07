#pragma once

#include <span>

#include <absl/functional/function_ref.h>

#include "kernels/cpu/kernels.h"
#include "worker/base/thread_pool.h"

namespace lockstep {

// Cuts a matmul into tasks for the threads.
class ParallelMatMul {
 public:
  // `scratch` holds the packed input of the largest product.
  ParallelMatMul(const CpuKernels& kernels, ThreadPool& pool, std::span<float> scratch)
      : kernels_(kernels), pool_(pool), scratch_(scratch) {}

  // Computes every output of `product`, whose input and range of outputs are filled in here.
  void Run(absl::FunctionRef<const float*(int token)> input_row, MatMulTask product);

 private:
  void PackInput(absl::FunctionRef<const float*(int token)> input_row, const MatMulTask& product);
  void RunPart(MatMulTask product, Range tiles, Range strips) const;

  const CpuKernels& kernels_;
  ThreadPool& pool_;
  std::span<float> scratch_;
};

}  // namespace lockstep
