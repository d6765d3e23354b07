// The keys and values of one KV head for a run of positions, on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/packed_matrix.h"

namespace lockstep {

inline constexpr int kBlockTokens = 32;
inline constexpr int kMaxHeadDim = 256;

// Both halves are packed matrices, so attention is two matmuls on the same inner loop as any other.
struct KvBlockFormat {
  DType dtype;  // bf16 or fp32.
  int head_dim;

  int64_t half_bytes() const { return PackedBytes(dtype, kBlockTokens, head_dim); }
  int64_t bytes() const { return 2 * half_bytes(); }

  PackedMatrix Keys(std::byte* block) const {
    return {block, dtype, kBlockTokens, Padded(head_dim)};
  }
  PackedMatrix Values(std::byte* block) const {
    return {block + half_bytes(), dtype, Padded(head_dim), kBlockTokens};
  }
};

}  // namespace lockstep
