// Ids, ranges and number formats that every layer shares. Plain C++.
#pragma once

#include <bit>
#include <cstdint>

namespace lockstep {

using TokenId = int32_t;

// The half-open interval [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  constexpr int size() const { return end - begin; }
  constexpr bool contains(int index) const { return begin <= index && index < end; }
  bool operator==(const Range&) const = default;
};

// Part `index` of [0, count) cut into `num_parts`, the longer parts first.
inline Range EvenPart(int count, int num_parts, int index) {
  const auto boundary = [&](int i) {
    return i * (count / num_parts) + (i < count % num_parts ? i : count % num_parts);
  };
  return {boundary(index), boundary(index + 1)};
}

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int ElementBytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

template <typename T>
constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

constexpr float BFloat16ToFloat(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// To nearest, ties to even. A NaN stays a NaN.
constexpr uint16_t FloatToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr float Float16ToFloat(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude);
  // The product moves the exponent's bias from 15 to 127, and normalizes subnormals on the way.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

// For a value that fp16 holds exactly. The product undoes that of Float16ToFloat.
constexpr uint16_t ExactFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value * 0x1p-112F);
  return (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
}

inline float ElementToFloat(const void* elements, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(elements)[index];
  const uint16_t bits = static_cast<const uint16_t*>(elements)[index];
  return dtype == DType::kBFloat16 ? BFloat16ToFloat(bits) : Float16ToFloat(bits);
}

// Rounds to bf16, but not to fp16, which must hold `value` exactly.
inline void StoreElement(float value, void* elements, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(elements)[index] = value;
  } else {
    static_cast<uint16_t*>(elements)[index] =
        dtype == DType::kBFloat16 ? FloatToBFloat16(value) : ExactFloat16(value);
  }
}

}  // namespace lockstep
