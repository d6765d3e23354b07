// The activations by their definitions, in double precision.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "kernels/activation.h"

namespace lockstep {

inline constexpr std::array kAllActivations = {Activation::kNone, Activation::kRelu,
                                               Activation::kGelu, Activation::kGeluTanh,
                                               Activation::kSilu};

inline double Activated(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kGelu:
      return 0.5 * x * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kGeluTanh:
      return 0.5 * x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
  }
  return x;
}

}  // namespace lockstep
