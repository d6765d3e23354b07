// The few forms in which both back ends hold quantized weights, whatever the checkpoint's layout.
//
// A weight is (the value of its code - a zero point) * a scale. Each row has a scale, and perhaps a
// zero point, for every group of consecutive columns.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/types.h"

namespace lockstep {

enum class Codes : uint8_t {
  kNone,  // The weights are floats.
  kInt8,  // Unsigned, as is kInt4. Without zero points, the middle code is zero: 128, or 8.
  kInt4,
  kFp8,  // E4M3.
  kNf4,
  kFp4,  // bitsandbytes' table, which is not E2M1.
};

struct Quantization {
  Codes codes = Codes::kNone;
  bool has_zeros = false;  // For integers only. A zero point is as wide as a code.
  DType scale_dtype = DType::kFloat32;
  int group_size = 0;  // In columns; the last group may be short. 0 is the whole row.

  constexpr explicit operator bool() const { return codes != Codes::kNone; }
  bool operator==(const Quantization&) const = default;

  constexpr int bits() const { return codes == Codes::kInt8 || codes == Codes::kFp8 ? 8 : 4; }
  constexpr bool is_integer() const { return codes == Codes::kInt8 || codes == Codes::kInt4; }
  constexpr int default_zero() const { return is_integer() ? 1 << (bits() - 1) : 0; }

  constexpr int GroupOf(int column) const { return group_size == 0 ? 0 : column / group_size; }
  constexpr Range GroupsOf(Range columns) const {
    return {GroupOf(columns.begin), GroupOf(columns.end - 1) + 1};
  }
  constexpr int NumGroups(int num_columns) const { return GroupOf(num_columns - 1) + 1; }
};

// The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
inline constexpr std::array<float, 16> kNf4Values = {
    -1.0F,          -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.18477343F,
    -0.0910500363F, 0.0F,          0.0795802996F, 0.160930201F,  0.246112302F,  0.337915242F,
    0.440709829F,   0.562617004F,  0.722956836F,  1.0F};

inline constexpr std::array<float, 16> kFp4Values = {
    0.0F, 0.0625F / 12,  8.0F / 12,  1.0F,  4.0F / 12,  0.5F,  2.0F / 12,  0.25F,
    0.0F, -0.0625F / 12, -8.0F / 12, -1.0F, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F};

inline constexpr float kLargestFp8 = 448;

// The two codes for NaN read as 480 and -480 here and in every kernel; no writer emits them.
constexpr float Fp8ToFloat(uint8_t code) {
  const uint32_t bits = (code & 0x80U) << 24 | (code & 0x7fU) << 20;
  return std::bit_cast<float>(bits) * 0x1p120F;
}

// To the nearest, ties to even, and saturating.
constexpr uint8_t FloatToFp8(float value) {
  const auto sign = static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 24 & 0x80);
  const float magnitude = value < 0 ? -value : value;
  if (!(magnitude < kLargestFp8)) return sign | 0x7e;
  // Below the normal range, codes count in steps of 2^-9: the last place of a float near 2^14.
  if (magnitude < 0x1p-6F) return sign | (std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 0xf);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (120U << 23);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

constexpr float CodeValue(Codes codes, uint8_t code) {
  switch (codes) {
    case Codes::kFp8:
      return Fp8ToFloat(code);
    case Codes::kNf4:
      return kNf4Values[code];
    case Codes::kFp4:
      return kFp4Values[code];
    default:
      return code;
  }
}

}  // namespace lockstep
