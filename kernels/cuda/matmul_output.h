// What every matmul does with an output's sums.
#pragma once

#include "kernels/cuda/common.h"
#include "kernels/cuda/matmul.h"

namespace lockstep::cuda {

// Both activations are x * sigmoid(something), since 1 + tanh(u) = 2 * sigmoid(2u).
LOCKSTEP_DEVICE float Activate(Activation activation, float x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
  const float argument =
      activation == Activation::kSilu ? x : kTwiceRootOfTwoOverPi * (x + 0.044715F * x * x * x);
  return __fdividef(x, 1 + __expf(-argument));
}

LOCKSTEP_DEVICE void FinishOutput(const MatMulParams& p, int token, int output, float value,
                                  float gate) {
  if (p.bias) value += p.bias[output];
  if (p.gate_bias) gate += p.gate_bias[output];
  if (p.gate) value *= Activate(p.activation, gate);
  if (p.out_dtype == DType::kFloat32) {
    Store(value, RowOf<float>(p.out, token) + output);
  } else {
    Store(value, RowOf<BFloat16>(p.out, token) + output);
  }
}

}  // namespace lockstep::cuda
