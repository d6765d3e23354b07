// How each weight format feeds the inner loop. A format consumes a pair of columns in kSteps
// multiply-adds; `pair` points at those columns of a panel, and `lane` is a row of the panel.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/cpu/vector.h"
#include "kernels/packed_matrix.h"

namespace lockstep {

// Widens each weight to fp32, which is exact, and multiplies by an fp32 input.
template <typename Isa, DType kDType>
struct WidenedFormat {
  using S = Simd<Isa>;
  using Vec = typename S::Vec;
  using Input = float;
  static constexpr int kWeightBytes = ElementBytes(kDType);
  static constexpr int kSteps = 2;

  static Input ToInput(float value) { return value; }
  static Vec LoadInput(const Input* pair, int step) { return S::Splat(pair[step]); }
  static Vec MultiplyAdd(Vec input, Vec weights, Vec sum) { return S::Fma(input, weights, sum); }

  static Vec LoadWeights(const std::byte* pair, int lane, int step) {
    if constexpr (kDType == DType::kBFloat16) {
      const auto both = S::template Load<typename S::Bits>(pair + lane * 4);
      return std::bit_cast<Vec>(step == 0 ? both << 16 : both & 0xffff0000);
    } else if constexpr (kDType == DType::kFloat16) {
      return S::LoadFloat16(pair + (step * kPanelRows + lane) * 2);
    } else {
      return S::Load(pair + (step * kPanelRows + lane) * 4);
    }
  }
};

// Rounds the input to bf16, and takes both columns in one instruction.
template <typename Isa>
struct BFloat16DotFormat {
  using S = Simd<Isa>;
  using Vec = typename S::Vec;
  using Bits = typename S::Bits;
  using Input = uint16_t;
  static constexpr int kWeightBytes = 2;
  static constexpr int kSteps = 1;

  static Input ToInput(float value) { return FloatToBFloat16(value); }

  static Bits LoadInput(const Input* pair, int /*step*/) {
    return Bits{} + S::template Load<uint32_t>(pair);
  }
  static Vec MultiplyAdd(Bits input, Bits weights, Vec sum) {
    return S::DotBFloat16(input, weights, sum);
  }
  static Bits LoadWeights(const std::byte* pair, int lane, int /*step*/) {
    return S::template Load<Bits>(pair + lane * 4);
  }
};

}  // namespace lockstep
