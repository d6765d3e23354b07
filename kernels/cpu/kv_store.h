// Writes the CPU's KV blocks. Keys are a packed matrix [token][channel] and values one [channel]
// [token], so attention is two matmuls on the same inner loop as any other. Codes are packed as
// fp32 is, a byte each.
#pragma once

#include <cstddef>

#include "kernels/kv_block.h"

namespace lockstep {

// For each query and each key, after its rotation, if the cache is quantized.
void MixChannels(int head_dim, float* x);

// Leaves the padding as it is.
void StoreKv(const KvBlockFormat& format, const float* key, const float* value, std::byte* block,
             int token);

}  // namespace lockstep
