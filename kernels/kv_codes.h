// How both back ends quantize a key or a value to 8 bits, with no calibration.
//
// Each vector has a scale of its own, so nothing depends on its neighbours, and a block can be
// copied or shared like any other. A key's few large channels would leave the rest with few codes,
// so queries and keys are first mixed by one orthogonal map, which keeps their products.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/quantization.h"

namespace lockstep {

// The mixing is Hadamard's transform where the head size is a power of two. Its stages are all
// alike, and each is orthogonal at any even size.
constexpr int NumMixingStages(int head_dim) {
  int count = 0;
  while (2 << count <= head_dim) ++count;
  return count;
}

// A stage is this for each pair from 0 to `half`, which is head_dim / 2.
constexpr void MixPair(const float* in, int pair, int half, float* out) {
  constexpr float kRootOfHalf = 0.707106781F;
  const float first = in[2 * pair];
  const float second = in[2 * pair + 1];
  out[pair] = (first + second) * kRootOfHalf;
  out[half + pair] = (first - second) * kRootOfHalf;
}

// As integers, magnitudes keep their order, and a NaN is the greatest.
constexpr uint32_t MagnitudeBits(float value) {
  return std::bit_cast<uint32_t>(value) & 0x7fffffff;
}

// Takes the greatest MagnitudeBits of a vector. Every code is finite, so a scale of NaN stands for
// a vector that is not. Any other scale has a finite inverse.
constexpr float KvScale(Codes codes, uint32_t greatest_bits) {
  const auto greatest = std::bit_cast<float>(greatest_bits);
  const float share = codes == Codes::kInt8 ? 1.0F / 127 : 1 / kLargestFp8;
  return (greatest + 0x1p-64F) * share + greatest * 0;
}

// The code for an element that has been divided by its scale: two's complement, or E4M3. A CPU is
// slow at subnormals, so those codes are left out; they are under 1/28,000 of the largest.
constexpr uint8_t KvCode(Codes codes, float scaled) {
  // Near this number, a float's last place is 1.
  if (codes == Codes::kInt8) return std::bit_cast<uint32_t>(scaled + 0x1.8p23F) & 0xff;
  const uint8_t code = FloatToFp8(scaled);
  return (code & 0x78) == 0 ? 0 : code;
}

}  // namespace lockstep
