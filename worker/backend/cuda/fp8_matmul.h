// Products on the FP8 tensor cores of sm_89 and later, for weights that lie by rows. They go
// through cuBLASLt, since an H100 runs an FP8 mma.sync on its 16-bit units.
#pragma once

#include <cstddef>
#include <span>

#include <absl/status/status.h>

#include "worker/backend/cuda/blas.h"

namespace lockstep::cuda {

// Device memory that a product overwrites.
struct Fp8Scratch {
  // Aligned as Blas wants. With no room for every token's codes and scale, they go in parts.
  std::span<std::byte> input;
  void* gates;  // As large as the output.
};

// Rounds each token's input to E4M3, the same way in any batch.
absl::Status MultiplyInFp8(const Blas& blas, const MatMulParams& product, Fp8Scratch scratch,
                           cudaStream_t stream);

}  // namespace lockstep::cuda
