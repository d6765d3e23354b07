// What every matmul does with an output's sums.
#pragma once

#include "kernels/cuda/common.h"
#include "kernels/cuda/matmul.h"

namespace lockstep::cuda {

// Each keeps a NaN.
LOCKSTEP_DEVICE float Activate(Activation activation, float x) {
  constexpr float kRootOfHalf = 0.707106781F;
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kGelu:
      return 0.5F * x * (1 + erff(kRootOfHalf * x));
    case Activation::kGeluTanh:  // 1 + tanh(u) = 2 * sigmoid(2u)
      return __fdividef(x, 1 + __expf(-kTwiceRootOfTwoOverPi * (x + 0.044715F * x * x * x)));
    case Activation::kSilu:
      return __fdividef(x, 1 + __expf(-x));
  }
  return x;
}

LOCKSTEP_DEVICE Quad Activate(Activation activation, Quad q) {
  return {Activate(activation, q.x), Activate(activation, q.y), Activate(activation, q.z),
          Activate(activation, q.w)};
}

LOCKSTEP_DEVICE void FinishOutput(const MatMulParams& p, int token, int output, float value,
                                  float gate) {
  if (p.bias) value += p.bias[output];
  if (p.gate_bias) gate += p.gate_bias[output];
  value = Activate(p.activation, p.gate ? gate : value) * (p.gate ? value : 1);
  if (p.out_dtype == DType::kFloat32) {
    Store(value, RowOf<float>(p.out, token) + output);
  } else {
    Store(value, RowOf<BFloat16>(p.out, token) + output);
  }
}

}  // namespace lockstep::cuda
