#include "worker/backend/cuda/fp8_matmul.h"

#include <algorithm>

#include "kernels/cuda/fp8.h"
#include "worker/base/status.h"

namespace lockstep::cuda {
namespace {

Matrix RowsFrom(Matrix matrix, DType dtype, int64_t first) {
  return {static_cast<std::byte*>(matrix.data) + first * matrix.stride * ElementBytes(dtype),
          matrix.stride};
}

}  // namespace

absl::Status MultiplyInFp8(const Blas& blas, const MatMulParams& product, Fp8Scratch scratch,
                           cudaStream_t stream) {
  const auto room = static_cast<int>(scratch.input.size() / (product.depth + sizeof(float)));
  const int part_tokens = CeilDiv(product.num_tokens, CeilDiv(product.num_tokens, room));
  const Fp8Input rounded = {At<uint8_t>(scratch.input.data(), 0),
                            At<float>(scratch.input.data(), int64_t{part_tokens} * product.depth)};
  const Matrix gates = {scratch.gates, product.out.stride};
  for (int first = 0; first < product.num_tokens; first += part_tokens) {
    MatMulParams part = product;
    part.num_tokens = std::min(part_tokens, product.num_tokens - first);
    part.input = RowsFrom(product.input, product.dtype, first);
    part.out = RowsFrom(product.out, product.out_dtype, first);
    RoundInputToFp8(part, rounded, stream);

    MatMulParams bare = part;
    bare.input = {rounded.codes, product.depth};
    RETURN_IF_ERROR(blas.MultiplyFp8(bare, stream));
    if (product.gate) {
      bare.weight = product.gate;
      bare.out = gates;
      RETURN_IF_ERROR(blas.MultiplyFp8(bare, stream));
    }
    FinishFp8MatMul(part, gates, rounded.scales, stream);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
