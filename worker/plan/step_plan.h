// One step, as rank 0 tells it to every rank.
//
// Between steps a rank keeps two tables by slot, which only plans change: each sequence's pages and
// its tokens. Steps run in order, so a later plan may reuse a page or a slot at once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "worker/base/types.h"
#include "worker/plan/sampling.h"

namespace lockstep {

// As an input: the token that an earlier step sampled for this position, which rank 0 may not have
// seen yet. As a readout's target: sample one.
inline constexpr TokenId kSampled = -1;

// Consecutive tokens of one sequence. The chunks of a step fill its rows in order.
struct Chunk {
  int32_t slot;
  Range positions;
};

struct PageAssignment {
  int64_t table_index;  // From KvLayout::TableIndex.
  int64_t page;
};

// A row whose logits are wanted, to sample the next token or to score the known one.
struct Readout {
  int32_t row;
  TokenId target;
  int32_t num_top;

  // For sampling only.
  int32_t prompt_length = 0;
  Range biases;  // Within StepPlan::biases.
  SamplingParams sampling;
};

struct StepPlan {
  uint64_t number = 0;
  std::vector<Chunk> chunks;
  std::vector<TokenId> tokens;  // By row.
  std::vector<PageAssignment> pages;
  std::vector<Readout> readouts;
  std::vector<LogitBias> biases;

  int num_rows() const { return static_cast<int>(tokens.size()); }

  // Each keeps the capacity of what it fills, so the token loop does not allocate.
  void Clear();
  void Serialize(std::vector<std::byte>& out) const;
  void Deserialize(std::span<const std::byte> bytes);
};

struct ReadoutResult {
  bool finite;  // If not, the logits overflowed and the rest means nothing.
  TokenLogprob chosen;
  std::array<TokenLogprob, kMaxTopLogprobs> top;  // The first `num_top`, the likeliest first.
};

}  // namespace lockstep
