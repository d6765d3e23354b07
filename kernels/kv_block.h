// The keys and values of one KV head for a run of positions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/packed_matrix.h"

namespace lockstep {

inline constexpr int kBlockTokens = 32;
inline constexpr int kMaxHeadDim = 256;

// What follows the codes in a quantized block.
struct KvScales {
  float keys[kBlockTokens];
  float values[kBlockTokens];
};

// A block is its keys, then its values, then any scales: a multiple of 256 bytes. The order within
// each half is the back end's own.
struct KvBlockFormat {
  DType dtype;  // bf16 or fp32: what it holds, or would if it were not quantized.
  int head_dim;
  Codes codes = Codes::kNone;  // Or kInt8 or kFp8, as kv_codes.h describes.

  constexpr bool is_quantized() const { return codes != Codes::kNone; }

  constexpr int half_bytes() const {
    return kBlockTokens * Padded(head_dim) * (is_quantized() ? 1 : ElementBytes(dtype));
  }
  constexpr int64_t bytes() const {
    return 2 * half_bytes() + (is_quantized() ? int{sizeof(KvScales)} : 0);
  }

  std::byte* Values(std::byte* block) const { return block + half_bytes(); }
  KvScales& Scales(std::byte* block) const {
    return *reinterpret_cast<KvScales*>(Values(block) + half_bytes());
  }
};

}  // namespace lockstep
