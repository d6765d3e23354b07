#include "tests/cuda/emulator/fragments.h"

#include <cstring>

#include "kernels/types.h"

namespace lockstep::emulator {

void MultiplyFragments(MmaFragments& fragments) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      float* elements = &a[group + i % 2 * 8][pair + i / 2 * 8];
      elements[0] = BFloat16ToFloat(fragments.a[lane][i]);
      elements[1] = BFloat16ToFloat(fragments.a[lane][i] >> 16);
    }
    for (int i = 0; i < 2; ++i) {
      b[pair + i * 8][group] = BFloat16ToFloat(fragments.b[lane][i]);
      b[pair + i * 8 + 1][group] = BFloat16ToFloat(fragments.b[lane][i] >> 16);
    }
  }

  using Quad = float __attribute__((vector_size(16)));
  Quad b_quads[16][2];
  std::memcpy(b_quads, b, sizeof(b));
  for (int group = 0; group < 8; ++group) {
    Quad products[2][2] = {};  // Of the rows `group` and 8 further on.
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 4; ++i)
        products[i / 2][i % 2] += a[group + i / 2 * 8][k] * b_quads[k][i % 2];
    }
    for (int t = 0; t < 4; ++t) {
      for (int i = 0; i < 4; ++i) {
        fragments.sums[4 * group + t][i] += products[i / 2][t / 2][t % 2 * 2 + i % 2];
      }
    }
  }
}

void LoadFragments(const void* const (&rows)[kLanes], bool transposed, uint32_t (&out)[kLanes][4]) {
  for (int i = 0; i < 4; ++i) {
    uint16_t matrix[8][8];
    for (int row = 0; row < 8; ++row)
      std::memcpy(matrix[row], rows[8 * i + row], sizeof(matrix[0]));
    for (int lane = 0; lane < kLanes; ++lane) {
      const int group = lane / 4;
      const int pair = lane % 4 * 2;
      const uint32_t low = transposed ? matrix[pair][group] : matrix[group][pair];
      const uint32_t high = transposed ? matrix[pair + 1][group] : matrix[group][pair + 1];
      out[lane][i] = low | high << 16;
    }
  }
}

}  // namespace lockstep::emulator
