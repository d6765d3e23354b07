#pragma once

#include "kernels/activation.h"
#include "kernels/cpu/vector.h"

namespace lockstep {

// x times the chance that a normal variable is below it. The tail's area is formula 7.1.26 of
// Abramowitz and Stegun, which is within 1e-7.
template <typename Isa>
inline typename Isa::Vec Gelu(typename Isa::Vec x) {
  using S = Simd<Isa>;
  const auto magnitude = S::Max(x, -x);
  const auto t = 1.0F / (1.0F + 0.3275911F * 0.707106781F * magnitude);
  auto series = S::Splat(1.061405429F);
  constexpr float kCoefficients[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  LOCKSTEP_UNROLL
  for (const float coefficient : kCoefficients) series = S::Fma(series, t, S::Splat(coefficient));
  const auto tail = 0.5F * t * series * S::Exp(-0.5F * x * x);
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

// Each keeps a NaN.
template <typename Isa>
inline typename Isa::Vec Activate(Activation activation, typename Isa::Vec x) {
  using S = Simd<Isa>;
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return S::Max(S::Splat(0), x);
    case Activation::kGelu:
      return Gelu<Isa>(x);
    case Activation::kGeluTanh:  // 1 + tanh(u) = 2 * sigmoid(2u)
      return x / (1.0F + S::Exp(-kTwiceRootOfTwoOverPi * S::Fma(0.044715F * x * x, x, x)));
    case Activation::kSilu:
      return x / (1.0F + S::Exp(-x));
  }
  return x;
}

}  // namespace lockstep
