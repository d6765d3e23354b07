// Causal attention over the paged cache, which already holds the step's own keys and values.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"

namespace lockstep::cuda {

// Consecutive rows of one sequence.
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
  float scale;
  int window;  // Keys seen, the query's own included. At least 1.

  const QueryTile* tiles;
  int num_tiles;

  // For decode: DecodeScratchBytes of memory that is zero before the first launch.
  void* scratch;
  int num_multiprocessors;
};

constexpr bool HasFastAttention(DType dtype, int head_dim) {
  return dtype == DType::kBFloat16 && (head_dim == 64 || head_dim == 128 || head_dim == 256);
}

// Holds the partial results of split sequences, for any batch and any number of multiprocessors.
constexpr int64_t DecodeScratchBytes(int head_dim) {
  constexpr int64_t kMaxBlocks = 1024;
  return kMaxBlocks * (16 * (head_dim + 2) + 1) * 4;
}

// Tiles of up to kMaxTileRows rows.
void AttendPrefill(Variant variant, const AttentionParams& params, Stream stream);

// Tiles of one row, which may be padding.
void AttendDecode(Variant variant, const AttentionParams& params, Stream stream);

}  // namespace lockstep::cuda
