// What the GPU's kernels have in common, as plain C++.
//
// A launch function queues work on a stream and returns; an error is left for cudaGetLastError.
// Pointers are to device memory. Whatever changes from one decode step to the next is read from
// there too, so a launch can be captured in a graph and replayed.
//
// Weights, activations and KV are all bf16 or all fp32, unless quantized. Sums are always fp32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/kv_block.h"
#include "kernels/kv_codes.h"
#include "kernels/types.h"

struct CUstream_st;

namespace lockstep::cuda {

using Stream = CUstream_st*;

// A fast kernel has a plain twin that gives the same result, up to rounding, in the obvious way.
enum class Variant : uint8_t { kFast, kPlain };

// Row-major. The stride is a multiple of kPadding elements, and `data` is aligned to 64 bytes.
struct Matrix {
  void* data = nullptr;
  int stride = 0;
};

// A row of the step. One without a slot only pads a graph's batch: kernels give it zeros or skip
// it, and touch no table for it.
struct RowInput {
  int32_t slot = -1;
  int32_t position = 0;
  TokenId token = 0;
};

// Each sequence's tokens so far: [slot][position].
struct TokenTable {
  TokenId* tokens;
  int max_length;

  constexpr TokenId* At(int slot, int position) const {
    return tokens + int64_t{slot} * max_length + position;
  }
};

// A rank's heads. Each row of qkv has its queries, keys and values; each of the three is padded.
struct Heads {
  int num_heads;
  int num_kv_heads;
  int head_dim;
  // Query head h reads KV head (h + first_in_group) / group_size. A rank may have only part of its
  // first group, and of its last.
  int group_size;
  int first_in_group;

  constexpr int first_key() const { return Padded(num_heads * head_dim); }
  constexpr int first_value() const { return first_key() + Padded(num_kv_heads * head_dim); }
};

// One layer's view of the cache. In a page it has [KV head][keys, values][kBlockTokens][row_width].
// If those are codes, each head's are followed by their KvScales. Positions that a sequence has not
// written hold anything, NaN included.
struct KvCache {
  std::byte* first_page;
  int64_t page_bytes;
  int row_width;  // Padded(head_dim)

  // Block b of a slot is in the page page_table[slot * entries_per_slot + b % num_entries]. Only
  // the entries of blocks that the step's queries can see are valid.
  const int32_t* page_table;
  int entries_per_slot;
  int num_entries;

  Codes codes = Codes::kNone;
};

// An element of a quantized cache: a sign, and the seven bits of an integer's or an E4M3's
// magnitude. The two then differ by one shift, so each kernel is compiled once for both.
struct KvByte {
  uint8_t bits;
};

constexpr KvByte ToKvByte(Codes codes, float scaled) {
  return {static_cast<uint8_t>(scaled < 0 ? 0x80 | KvCode(codes, -scaled) : KvCode(codes, scaled))};
}

// Where a column lies in a row of codes. Each 16 interleave their halves, so that the even bytes
// that ldmatrix gives a lane are its part of one operand, and the odd ones its part of the next.
constexpr int KvCodeIndex(int column) { return column / 16 * 16 + column % 8 * 2 + column / 8 % 2; }

}  // namespace lockstep::cuda
