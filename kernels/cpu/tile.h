// The inner loop of every matmul and of attention: a few tokens times a few panels, in registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/vector.h"
#include "kernels/packed_matrix.h"

namespace lockstep {

// A tile's input is [depth / kPadding][tokens][kPadding]: one stream, at offsets that the compiler
// knows, however wide the rows were.
constexpr int TileInputIndex(int num_tokens, int token, int first_column) {
  return first_column * num_tokens + token * kPadding;
}

struct TileOperands {
  const void* input;
  const std::byte* panels;
  int depth;  // Columns of the matrix.
  int num_outputs;
  const float* initial;  // What the sums start from; null for zeros.
  int initial_stride;
  float* out;
  int out_stride;
};

template <typename Format, int kTokens, int kPanels>
[[gnu::always_inline]] inline void MultiplyPanels(const TileOperands& tile, int first_output) {
  using S = typename Format::S;
  using Vec = typename S::Vec;
  constexpr int kVectors = kPanels * kPanelRows / S::kLanes;
  constexpr int kPairBytes = 2 * kPanelRows * Format::kWeightBytes;
  constexpr int kPrefetchBytes = 1024;

  Vec sums[kTokens][kVectors];
  LOCKSTEP_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int index = t * tile.initial_stride + first_output + v * S::kLanes;
      sums[t][v] = tile.initial ? S::Load(tile.initial + index) : Vec{};
    }
  }

  const int64_t row_bytes = int64_t{tile.depth} * Format::kWeightBytes;
  const int64_t panel_bytes = kPanelRows * row_bytes;
  const std::byte* pair = tile.panels + first_output * row_bytes;
  const auto* input = static_cast<const typename Format::Input*>(tile.input);
  for (int column = 0; column < tile.depth; column += kPadding) {
    for (int offset = 0; offset < kPadding; offset += 2, input += 2, pair += kPairBytes) {
      LOCKSTEP_UNROLL
      for (int p = 0; p < kPanels; ++p) __builtin_prefetch(pair + p * panel_bytes + kPrefetchBytes);
      LOCKSTEP_UNROLL
      for (int step = 0; step < Format::kSteps; ++step) {
        decltype(Format::LoadWeights(pair, 0, 0)) weights[kVectors];
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int row = v * S::kLanes;
          weights[v] =
              Format::LoadWeights(pair + row / kPanelRows * panel_bytes, row % kPanelRows, step);
        }
        LOCKSTEP_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const auto x = Format::LoadInput(input + t * kPadding, step);
          LOCKSTEP_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[t][v] = Format::MultiplyAdd(x, weights[v], sums[t][v]);
          }
        }
      }
    }
    input += (kTokens - 1) * kPadding;
  }

  LOCKSTEP_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    float* out = tile.out + int64_t{t} * tile.out_stride + first_output;
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) S::Store(sums[t][v], out + v * S::kLanes);
  }
}

// Fewer tokens leave registers for more panels, and a core reads several streams faster than one.
template <typename Format, int kTokens>
[[gnu::noinline]] void MultiplyTokens(const TileOperands& operands) {
  using S = typename Format::S;
  constexpr int kPanelsThatFit = S::kAccumulators * S::kLanes / (kTokens * kPanelRows);
  constexpr int kNarrow = kPanelsThatFit >= 2 ? 2 : 1;
  const TileOperands tile = operands;  // A copy that no store can alias.
  int output = 0;
  if constexpr (kPanelsThatFit >= 4) {
    for (; output + 4 * kPanelRows <= tile.num_outputs; output += 4 * kPanelRows) {
      MultiplyPanels<Format, kTokens, 4>(tile, output);
    }
  }
  for (; output < tile.num_outputs; output += kNarrow * kPanelRows) {
    MultiplyPanels<Format, kTokens, kNarrow>(tile, output);
  }
}

// out[token][output] = initial[token][output] + the sum over columns, in order, of input * weight.
template <typename Format, int kTokens = Format::S::kTileTokens>
void MultiplyTile(int num_tokens, const TileOperands& tile) {
  if constexpr (kTokens > 1) {
    if (num_tokens < kTokens) return MultiplyTile<Format, kTokens - 1>(num_tokens, tile);
  }
  MultiplyTokens<Format, kTokens>(tile);
}

}  // namespace lockstep
