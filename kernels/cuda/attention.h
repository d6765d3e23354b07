// Causal attention over the paged cache, which already holds the step's own keys and values.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"

namespace lockstep::cuda {

// Consecutive rows that hold consecutive positions of one sequence.
struct QueryTile {
  int32_t first_row;
  int32_t num_rows;
};
inline constexpr int kMaxTileRows = 64;

struct AttentionParams {
  DType dtype;
  Matrix qkv;  // The queries are normalized and rotated already.
  Matrix out;  // [row][head][head_dim]
  const RowInput* rows;
  Heads heads;
  KvCache cache;
  float scale;  // Positive.
  int window;   // Keys seen, the query's own included. At least 1.

  const QueryTile* tiles;
  int num_tiles;

  // For decode: DecodeScratchBytes of memory that is zero before the first launch.
  void* scratch;
  int num_multiprocessors;
};

constexpr bool HasFastAttention(DType dtype, int head_dim) {
  return dtype == DType::kBFloat16 && (head_dim == 64 || head_dim == 128 || head_dim == 256);
}

// A launch that splits sequences has at most this many blocks.
inline constexpr int kMaxSplitBlocks = 512;

// Holds the partial results of split sequences, for any batch and any number of multiprocessors.
// Launches that share it must not overlap.
constexpr int64_t DecodeScratchBytes(int head_dim) {
  return int64_t{kMaxSplitBlocks} * (16 * (head_dim + 10) + 1) * 4;
}

// Tiles of up to kMaxTileRows rows. A value that is not finite may also spoil rows of its tile that
// do not see it.
void AttendPrefill(Variant variant, const AttentionParams& params, Stream stream);

// Tiles of one row, which may be padding.
void AttendDecode(Variant variant, const AttentionParams& params, Stream stream);

}  // namespace lockstep::cuda
