// What the two fast attention kernels share around their loop, and how attention.cu launches them.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_loop.h"
#include "kernels/cuda/common.h"
#include "kernels/cuda/kv_cache.h"

namespace lockstep::cuda {

// Both fast kernels have a run of queries for each index along the grid's x.
struct FastParams {
  AttentionParams attention;
  int runs_per_group;
  int gap;  // As in Walk.

  FastParams(const AttentionParams& p, int tile_rows, int run_size)
      : attention(p),
        runs_per_group(
            CeilDiv(tile_rows * std::min(p.heads.group_size, p.heads.num_heads), run_size)),
        gap(p.deterministic ? kNumStrands - 1 : 0) {}

  int num_runs() const {
    return attention.num_tiles * attention.heads.num_kv_heads * runs_per_group;
  }
};

// The run is empty, or of negative size, if its tile or its group is too small to reach it.
LOCKSTEP_DEVICE Queries FindRun(const FastParams& params, int index, int run_size) {
  const AttentionParams& p = params.attention;
  const int group = index / params.runs_per_group;
  const QueryTile tile = p.tiles[group / p.heads.num_kv_heads];
  const int kv_head = group % p.heads.num_kv_heads;
  const int first_head = kv_head * p.heads.group_size - p.heads.first_in_group;
  const Range heads = {max(first_head, 0), min(first_head + p.heads.group_size, p.heads.num_heads)};
  const int first = index % params.runs_per_group * run_size;
  return {tile.first_row, p.rows[tile.first_row], kv_head, heads,
          Range{first, min(first + run_size, tile.num_rows * heads.size())}};
}

// Shares out the quads of a run's outputs among the block, as visit(query, column).
template <int kDim, typename Visit>
LOCKSTEP_DEVICE void ForEachOutputQuad(const Queries& queries, Visit visit) {
#pragma unroll 1
  for (int i = 4 * ThreadIndex(); i < queries.size() * kDim; i += 4 * kAttentionThreads) {
    visit(i / kDim, i % kDim);
  }
}

template <int kDim>
LOCKSTEP_DEVICE void StoreZeros(const Queries& queries, Matrix out) {
  ForEachOutputQuad<kDim>(queries, [&](int query, int column) {
    StoreQuad({}, queries.In<kDim>(out, query) + column);
  });
}

// Calls launch<Element, kDim>() for the cache's elements and the size of its heads.
template <typename Launcher>
void VisitFastShape(const AttentionParams& p, Launcher launch) {
  const auto visit = [&]<typename Element>(Element) {
    if (p.heads.head_dim == 64) return launch.template operator()<Element, 64>();
    if (p.heads.head_dim == 128) return launch.template operator()<Element, 128>();
    launch.template operator()<Element, 256>();
  };
  if (p.cache.codes != Codes::kNone) return visit(KvByte{});
  visit(BFloat16{});
}

// Among how many blocks a decode may share each run's keys.
int MaxSplits(const AttentionParams& p, int num_runs);

void FastPrefill(const AttentionParams& p, Stream stream);
void FastDeterministicDecode(const AttentionParams& p, Stream stream);

// Without a `rotation`, the queries are rotated and the cache is written already.
void FastDecode(const AttentionParams& p, const RotateParams* rotation, Stream stream);

}  // namespace lockstep::cuda
