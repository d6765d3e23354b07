#include "worker/backend/cpu/matmul.h"

#include <algorithm>

#include <absl/container/inlined_vector.h>
#include <glog/logging.h>

namespace lockstep {
namespace {

// Work is counted in tiles of tokens and in strips of kPadding outputs.

// A task's weights should stay in the second-level cache while its tokens stream past.
constexpr int64_t kTaskWeightBytes = 256 << 10;
constexpr int kTaskTokens = 192;

// With this many each, threads of unequal speed still finish together.
constexpr int kTasksPerThread = 8;

}  // namespace

void ParallelMatMul::Run(absl::FunctionRef<const float*(int token)> input_row, MatMulTask product) {
  PackInput(input_row, product);
  const int num_tiles = CeilDiv(product.num_tokens, kernels_.tile_tokens);
  const int num_strips = product.weight.rows / kPadding;

  // One tile reads each weight once, so memory is the limit, and long runs suit it best.
  if (num_tiles == 1) {
    pool_.RunRanges(num_strips, 1, [&](Range strips) { RunPart(product, {0, 1}, strips); });
    return;
  }

  const int64_t strip_bytes = PackedBytes(product.weight.dtype, kPadding, product.weight.columns) *
                              (product.gate.data ? 2 : 1);
  const int strips_in_cache = std::max(static_cast<int>(kTaskWeightBytes / strip_bytes), 2);
  const int num_bands = CeilDiv(product.num_tokens, kTaskTokens);
  const int blocks_for_balance = CeilDiv(kTasksPerThread * pool_.num_threads(), num_bands);
  const int num_blocks =
      std::min(std::max(CeilDiv(num_strips, strips_in_cache), blocks_for_balance), num_strips);
  pool_.Run(num_bands * num_blocks, [&](int task, int /*thread*/) {
    RunPart(product, EvenPart(num_tiles, num_bands, task / num_blocks),
            EvenPart(num_strips, num_blocks, task % num_blocks));
  });
}

void ParallelMatMul::PackInput(absl::FunctionRef<const float*(int token)> input_row,
                               const MatMulTask& product) {
  const int64_t depth = product.weight.columns;
  const int tile_tokens = kernels_.tile_tokens;
  CHECK_LE(product.num_tokens * depth, std::ssize(scratch_));
  pool_.RunRanges(CeilDiv(product.num_tokens, tile_tokens), 1, [&](Range tiles) {
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const int first = tile * tile_tokens;
      absl::InlinedVector<const float*, 16> rows(std::min(product.num_tokens - first, tile_tokens));
      for (int i = 0; i < std::ssize(rows); ++i) rows[i] = input_row(first + i);
      kernels_.pack_input(rows.data(), static_cast<int>(rows.size()), product.weight,
                          &scratch_[first * depth]);
    }
  });
}

void ParallelMatMul::RunPart(MatMulTask product, Range tiles, Range strips) const {
  const int first_token = tiles.begin * kernels_.tile_tokens;
  product.num_tokens = std::min(tiles.end * kernels_.tile_tokens, product.num_tokens) - first_token;
  product.input = &scratch_[int64_t{first_token} * product.weight.columns];
  product.out += int64_t{first_token} * product.out_stride;
  product.first_output = strips.begin * kPadding;
  product.end_output = strips.end * kPadding;
  kernels_.matmul(product);
}

}  // namespace lockstep
