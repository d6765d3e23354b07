// The arithmetic of mma and ldmatrix on a whole warp's registers, as kernels/cuda/device.h
// describes them. It needs nothing else of the emulator, so a test can hold it against a real GPU.
#pragma once

#include <cstdint>

namespace lockstep::emulator {

inline constexpr int kLanes = 32;

struct MmaFragments {
  uint32_t a[kLanes][4];
  uint32_t b[kLanes][2];
  float sums[kLanes][4];
};

// Sums are rounded to nearest at each term. Tensor cores round otherwise, so the two agree to the
// bit only where the sums are exact.
void MultiplyFragments(MmaFragments& fragments);

void LoadFragments(const void* const (&rows)[kLanes], bool transposed, uint32_t (&out)[kLanes][4]);

}  // namespace lockstep::emulator
