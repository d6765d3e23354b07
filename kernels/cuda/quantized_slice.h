// What the fast matmuls do with a slice of quantized weights. It is summed by itself, then scaled
// and added in fp32, so one loop serves every size of group.
#pragma once

#include <type_traits>

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/matmul_order.h"
#include "kernels/cuda/quantized.h"
#include "kernels/cuda/quantized_decoders.h"

namespace lockstep::cuda {

template <typename Decoder>
struct DecoderParams : QuantizedProduct {
  Decoder decoder;
  uint32_t groups_per_slice;  // In units of 2^-31, rounded up.

  LOCKSTEP_DEVICE unsigned GroupOf(unsigned slice) const {
    return __umulhi(2 * slice, groups_per_slice);
  }
  constexpr bool has_zeros() const { return Decoder::kHasZeros && weight.format.has_zeros; }
};

// The zero points of a lane's rows, as they are stored.
template <typename Decoder>
using FourZeros = std::conditional_t<Decoder::kBits == 4, uint16_t, uint32_t>;
template <typename Decoder>
inline constexpr uint32_t kDefaultZeros = Decoder::kBits == 4 ? 0x8888 : 0x80808080;

// To a byte each.
template <typename Decoder>
LOCKSTEP_DEVICE uint32_t UnpackZeros(uint32_t zeros) {
  return Decoder::kBits == 8 ? zeros : PickBytes(zeros, zeros >> 4, 0x5140) & 0x0f0f0f0f;
}

// Half the instructions of Float16ToFloat. The shift repeats the sign, and the mask keeps one.
LOCKSTEP_DEVICE float FiniteFloat16ToFloat(uint16_t half) {
  const int32_t spread = static_cast<int32_t>(uint32_t{half} << 16) >> 3;
  return __uint_as_float(spread & 0x8fffe000) * 0x1p112F;
}

LOCKSTEP_DEVICE void UnpackScales(const uint2 (&words)[2], DType dtype,
                                  float (&scales)[kLaneRows]) {
  const uint4 stored = {words[0].x, words[0].y, words[1].x, words[1].y};
  const auto unpack = [&](auto scale_of) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) scales[row] = scale_of(row);
  };
  const auto half = [&](int row) -> uint16_t { return WordOf(&stored, row / 2) >> row % 2 * 16; };
  if (dtype == DType::kFloat32) {
    unpack([&](int row) { return __uint_as_float(WordOf(&stored, row)); });
  } else if (dtype == DType::kBFloat16) {
    unpack([&](int row) { return BFloat16ToFloat(half(row)); });
  } else {
    unpack([&](int row) { return FiniteFloat16ToFloat(half(row)); });
  }
}

template <typename Decoder>
LOCKSTEP_DEVICE uint4 DecodeOctet(const Decoder& decoder, const uint4* codes, int row,
                                  uint32_t zeros) {
  Pairs pairs;
  decoder.Decode(codes, row, zeros, pairs);
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// As AddSlice, with a scale for each of the two rows.
LOCKSTEP_DEVICE void AddScaledSlice(uint4 upper, uint4 lower, const float (&scales)[2], uint4 input,
                                    float (&sums)[4]) {
  float unscaled[4] = {};
  AddSlice(upper, lower, input, unscaled);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = __fmaf_rn(unscaled[i], scales[i / 2], sums[i]);
}

}  // namespace lockstep::cuda
