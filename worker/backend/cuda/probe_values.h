#pragma once

#include <cstdint>
#include <vector>

#include "kernels/random.h"
#include "kernels/types.h"

namespace lockstep::cuda {

// Uniform between -limit and limit.
inline std::vector<uint16_t> RandomBFloat16(uint64_t key, int count, float limit) {
  std::vector<uint16_t> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = FloatToBFloat16(limit * static_cast<float>(2 * UniformDraw(key, i) - 1));
  }
  return values;
}

}  // namespace lockstep::cuda
