#pragma once

#include "kernels/activation.h"
#include "kernels/cpu/vector.h"

namespace lockstep {

// Both activations are x * sigmoid(something), since 1 + tanh(u) = 2 * sigmoid(2u).
template <typename Isa>
inline typename Isa::Vec Activate(Activation activation, typename Isa::Vec x) {
  using S = Simd<Isa>;
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
  const auto argument =
      activation == Activation::kSilu ? x : kTwiceRootOfTwoOverPi * S::Fma(0.044715F * x * x, x, x);
  return x / (1.0F + S::Exp(-argument));
}

}  // namespace lockstep
