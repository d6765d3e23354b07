#pragma once

#include "kernels/cpu/attention.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/rows.h"

namespace lockstep {

template <typename Isa>
constexpr CpuKernels MakeKernels(const char* name) {
  using Rows = RowKernels<Isa>;
  return {.name = name,
          .rounds_inputs = HasBFloat16Dot<Isa>,
          .tile_tokens = Isa::kTileTokens,
          .pack_input = MatMulKernels<Isa>::PackInput,
          .matmul = MatMulKernels<Isa>::MatMul,
          .attend = Attend<Isa>,
          .rms_norm = Rows::RmsNorm,
          .add = Rows::Add,
          .rotate = Rows::Rotate,
          .soft_cap = Rows::SoftCap,
          .max = Rows::Max,
          .exponentiate = Rows::Exponentiate,
          .count_from = Rows::CountFrom,
          .sum_from = Rows::SumFrom};
}

}  // namespace lockstep
