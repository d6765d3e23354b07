#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/types.h"

namespace lockstep {

// Widens a tensor's elements as they are stored, which is exact.
inline void ToFloats(const std::byte* stored, DType dtype, std::span<float> out) {
  const std::span halves(reinterpret_cast<const uint16_t*>(stored), out.size());
  if (dtype == DType::kFloat32) std::memcpy(out.data(), stored, out.size_bytes());
  if (dtype == DType::kBFloat16) std::ranges::transform(halves, out.begin(), BFloat16ToFloat);
  if (dtype == DType::kFloat16) std::ranges::transform(halves, out.begin(), Float16ToFloat);
}

}  // namespace lockstep
