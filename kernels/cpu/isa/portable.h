#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/lookup_table.h"

namespace lockstep {

// Whatever 128-bit vectors the compiler has for the target: SSE2, NEON, or none.
struct Portable {
  using Vec = float __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  static constexpr int kTileTokens = 2;
  static constexpr int kAccumulators = 8;

  static Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }

  // As Float16ToFloat, but with no branch and no subnormal fp32.
  static Vec LoadFloat16(const void* source) {
    using Ints = int32_t __attribute__((vector_size(16)));
    const Bits bits = LoadUint16(source);
    const auto magnitude = std::bit_cast<Ints>(bits & 0x7fff);
    const Ints normal = (magnitude << 13) + (112 << 23);
    const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24F;
    const Ints widened = magnitude < 0x400 ? std::bit_cast<Ints>(subnormal)
                                           : normal | ((magnitude >= 0x7c00) & 0x7f800000);
    return std::bit_cast<Vec>(std::bit_cast<Bits>(widened) | (bits & 0x8000) << 16);
  }
  static Bits LoadUint16(const void* source) {
    using Shorts = uint16_t __attribute__((vector_size(8)));
    Shorts values;
    std::memcpy(&values, source, sizeof(values));
    return __builtin_convertvector(values, Bits);
  }
  static Bits LoadUint8(const void* source) {
    const auto* values = static_cast<const uint8_t*>(source);
    return Bits{values[0], values[1], values[2], values[3]};
  }
  static Bits LoadInt8(const void* source) { return (LoadUint8(source) ^ 0x80) - 0x80; }

  static void Lookup(const LookupTable& table, Bits codes, Vec* out) {
    for (int i = 0; i < 4; ++i) {
      const auto value = [&](int lane) { return table.values[codes[lane] >> 8 * i & 15]; };
      out[i] = Vec{value(0), value(1), value(2), value(3)};
    }
  }
};

}  // namespace lockstep
