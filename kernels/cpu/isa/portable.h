#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/types.h"

namespace lockstep {

// Whatever 128-bit vectors the compiler has for the target: SSE2, NEON, or none.
struct Portable {
  using Vec = float __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  static constexpr int kTileTokens = 2;
  static constexpr int kAccumulators = 8;

  static Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }

  static Vec LoadFloat16(const void* source) {
    uint16_t bits[4];
    std::memcpy(bits, source, sizeof(bits));
    return Vec{Float16ToFloat(bits[0]), Float16ToFloat(bits[1]), Float16ToFloat(bits[2]),
               Float16ToFloat(bits[3])};
  }
  static Bits LoadUint16(const void* source) {
    uint16_t values[4];
    std::memcpy(values, source, sizeof(values));
    return Bits{values[0], values[1], values[2], values[3]};
  }
  static Bits LoadUint8(const void* source) {
    const auto* values = static_cast<const uint8_t*>(source);
    return Bits{values[0], values[1], values[2], values[3]};
  }

  static Vec Lookup(const float* table, Bits indices) {
    indices &= 15;
    return Vec{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
  }
};

}  // namespace lockstep
