#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace lockstep {

// Sixteen floats, in each form that an instruction set can index in registers.
struct alignas(64) LookupTable {
  constexpr explicit LookupTable(const std::array<float, 16>& floats) {
    for (int i = 0; i < 16; ++i) {
      values[i] = floats[i];
      for (int byte = 0; byte < 4; ++byte)
        bytes[byte][i] = std::bit_cast<uint32_t>(floats[i]) >> 8 * byte;
    }
  }

  float values[16] = {};
  uint8_t bytes[4][16] = {};  // The lowest byte of every value, then the next, and so on.
};

}  // namespace lockstep
