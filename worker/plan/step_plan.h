// One step, as rank 0 tells it to every rank.
//
// Between steps a rank keeps two tables by slot, which only plans change: each sequence's pages and
// its tokens. Steps run in order, so a later plan may reuse a page or a slot at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/sampling.h"
#include "kernels/types.h"

namespace lockstep {

// Consecutive tokens of one sequence. The chunks of a step fill its rows in order.
struct Chunk {
  int32_t slot;
  Range positions;
};

struct PageAssignment {
  int64_t table_index;  // From KvLayout::TableIndex.
  int64_t page;
};

struct PageCopy {
  enum class Route : int32_t { kWithinCache, kToSwap, kFromSwap };
  Route route;
  int32_t from;
  int32_t to;
};

// A step first makes its copies, in order; then changes the tables, no entry twice; then computes
// its rows, of which there may be none.
struct StepPlan {
  uint64_t number = 0;
  std::vector<PageCopy> copies;
  // Sequences that start with KV already in place, and the tokens that it stands for, one sequence
  // after another. Penalties read them from the table.
  std::vector<Chunk> restored;
  std::vector<TokenId> restored_tokens;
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

}  // namespace lockstep
