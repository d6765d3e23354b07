#pragma once

#include "kernels/cpu/attention.h"
#include "kernels/cpu/decoding_matmul.h"
#include "kernels/cpu/integer_matmul.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/rows.h"

namespace lockstep {

template <typename Isa>
constexpr CpuKernels MakeKernels(const char* name) {
  using Rows = RowKernels<Isa>;
  using Floats = MatMulKernels<Isa>;
  const MatMulKernel decoding = {Isa::kTileTokens,
                                 Floats::template Pack<WidenedFormat<Isa, DType::kFloat32>>,
                                 DecodingMatMul<Isa>::Multiply};
  MatMulKernel integer = decoding;
  if constexpr (MultipliesBytes<Isa>) integer = IntegerMatMul<Isa>::Kernel();
  return {.name = name,
          .rounds_inputs = HasBFloat16Dot<Isa>,
          .float_matmul = {Isa::kTileTokens, Floats::PackInput, Floats::MatMul},
          .decoding_matmul = decoding,
          .integer_matmul = integer,
          .attend = Attend<Isa>,
          .rms_norm = Rows::RmsNorm,
          .layer_norm = Rows::LayerNorm,
          .add = Rows::Add,
          .rotate = Rows::Rotate,
          .soft_cap = Rows::SoftCap,
          .max = Rows::Max,
          .exponentiate = Rows::Exponentiate,
          .count_from = Rows::CountFrom,
          .sum_from = Rows::SumFrom};
}

}  // namespace lockstep
