// The blocks in the KV cache, and the pages under them. It only counts: what is in a page is known
// to the back ends, and who holds a block to KvCache.
//
// A block here is kBlockTokens positions in all layers of one kind, so it has a page for each of
// that kind's groups. It is live while any sequence holds it. After that a full block stays,
// cached, until its pages are wanted for something else.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include "worker/plan/step_plan.h"
#include "worker/scheduler/id_pool.h"
#include "worker/scheduler/prefix_digest.h"

namespace lockstep {

using BlockId = int32_t;

class BlockPool {
 public:
  // A block that a step in flight fills. By the time that ends, it may have been evicted.
  struct Filled {
    BlockId id;
    uint32_t generation;
  };

  explicit BlockPool(int capacity);

  // In pages.
  int capacity() const { return pages_.limit(); }
  int num_live() const { return pages_.num_used() - num_cached_; }
  int num_cached() const { return num_cached_; }
  int num_available() const { return capacity() - num_live(); }

  std::span<const int32_t> pages(BlockId id) const { return blocks_[id].pages; }
  bool is_live(BlockId id) const { return blocks_[id].num_holders > 0; }

  // A new block, held once. It takes free pages first, then those cached for longest.
  BlockId Allocate(int kind, int num_pages);
  void Hold(BlockId id);
  void Release(BlockId id);

  // The prefix index. A filled block is kept like a cached one, but is found only once Publish has
  // given it a digest: its last tokens may be samples that rank 0 has yet to see.
  Filled MarkFilled(BlockId id);
  void Publish(Filled filled, const std::optional<PrefixDigest>& digest);
  std::optional<BlockId> Find(int kind, const PrefixDigest& digest) const;

  // At least num_live(). Until is_compact(), call nothing that allocates.
  void SetCapacity(int num_pages);
  bool is_compact() const { return pages_.num_beyond() == 0; }

  // Moves blocks to pages within the capacity, and returns them, sorted: as many as their holders
  // can be told of with `max_assignments`.
  std::vector<BlockId> Compact(int64_t max_assignments, std::vector<PageCopy>& copies);

 private:
  enum class State : uint8_t { kPrivate, kFilled, kPublished };

  struct Block {
    absl::InlinedVector<int32_t, 4> pages;  // None, while the id is unused.
    PrefixDigest digest = {};
    BlockId older = 0;  // The cached blocks form a ring, by the time of their release.
    BlockId newer = 0;
    uint32_t generation = 0;
    int32_t num_holders = 0;
    uint8_t kind = 0;
    State state = State::kPrivate;
  };

  static constexpr BlockId kRing = 0;  // No block, but where the ring starts and ends.

  void Cache(BlockId id);
  void Uncache(BlockId id);
  void Evict(BlockId id);
  void Free(BlockId id);

  IdPool pages_;
  int num_cached_ = 0;
  std::deque<Block> blocks_;
  std::vector<BlockId> unused_ids_;
  std::array<absl::flat_hash_map<PrefixDigest, BlockId>, 2> index_;  // By kind.
};

}  // namespace lockstep
