#include "worker/scheduler/block_pool.h"

#include <algorithm>
#include <utility>

#include <glog/logging.h>

namespace lockstep {

BlockPool::BlockPool(int capacity) : pages_(capacity), blocks_(1) {}

BlockId BlockPool::Allocate(int kind, int num_pages) {
  while (pages_.num_free() < num_pages) Evict(blocks_[kRing].newer);
  if (unused_ids_.empty()) {
    unused_ids_.push_back(static_cast<BlockId>(blocks_.size()));
    blocks_.emplace_back();
  }
  const BlockId id = unused_ids_.back();
  unused_ids_.pop_back();

  Block& block = blocks_[id];
  block.kind = kind;
  block.num_holders = 1;
  block.pages.resize(num_pages);
  for (int32_t& page : block.pages) page = pages_.Take();
  return id;
}

void BlockPool::Hold(BlockId id) {
  if (blocks_[id].num_holders++ == 0) Uncache(id);
}

void BlockPool::Release(BlockId id) {
  Block& block = blocks_[id];
  CHECK_GT(block.num_holders, 0) << "KV block " << id << " was released twice";
  if (--block.num_holders > 0) return;
  if (block.state == State::kPrivate) return Free(id);
  Cache(id);
}

BlockPool::Filled BlockPool::MarkFilled(BlockId id) {
  blocks_[id].state = State::kFilled;
  return {id, blocks_[id].generation};
}

void BlockPool::Publish(Filled filled, const std::optional<PrefixDigest>& digest) {
  Block& block = blocks_[filled.id];
  if (block.generation != filled.generation) return;
  if (digest) {
    // Of two copies, the index keeps one that is in use, so that it ages with the blocks after it.
    if (const auto twin = Find(block.kind, *digest); twin && !is_live(*twin)) Evict(*twin);
    if (index_[block.kind].emplace(*digest, filled.id).second) {
      block.digest = *digest;
      block.state = State::kPublished;
      return;
    }
  }
  block.state = State::kPrivate;
  if (!is_live(filled.id)) Evict(filled.id);
}

std::optional<BlockId> BlockPool::Find(int kind, const PrefixDigest& digest) const {
  const auto found = index_[kind].find(digest);
  if (found == index_[kind].end()) return std::nullopt;
  return found->second;
}

void BlockPool::SetCapacity(int num_pages) {
  pages_.SetLimit(num_pages);
  while (pages_.num_used() > num_pages) Evict(blocks_[kRing].newer);
}

std::vector<BlockId> BlockPool::Compact(int64_t max_assignments, std::vector<PageCopy>& copies) {
  const auto is_beyond = [&](int32_t page) { return page >= capacity(); };
  std::vector<BlockId> moved;
  for (BlockId id = 0; id < std::ssize(blocks_) && !is_compact(); ++id) {
    Block& block = blocks_[id];
    if (std::ranges::none_of(block.pages, is_beyond)) continue;
    max_assignments -= std::ssize(block.pages) * std::max(block.num_holders, 1);
    if (max_assignments < 0) break;
    for (int32_t& page : block.pages) {
      if (!is_beyond(page)) continue;
      copies.push_back({PageCopy::Route::kWithinCache, page, pages_.Take()});
      pages_.Return(std::exchange(page, copies.back().to));
    }
    moved.push_back(id);
  }
  return moved;
}

void BlockPool::Cache(BlockId id) {
  Block& block = blocks_[id];
  block.older = blocks_[kRing].older;
  block.newer = kRing;
  blocks_[block.older].newer = blocks_[kRing].older = id;
  num_cached_ += static_cast<int>(block.pages.size());
}

void BlockPool::Uncache(BlockId id) {
  const Block& block = blocks_[id];
  blocks_[block.older].newer = block.newer;
  blocks_[block.newer].older = block.older;
  num_cached_ -= static_cast<int>(block.pages.size());
}

void BlockPool::Evict(BlockId id) {
  CHECK_NE(id, kRing) << "live blocks need more pages than the cache has";
  Uncache(id);
  Free(id);
}

void BlockPool::Free(BlockId id) {
  Block& block = blocks_[id];
  if (block.state == State::kPublished) index_[block.kind].erase(block.digest);
  for (const int32_t page : block.pages) pages_.Return(page);
  block.pages.resize(0);  // Unlike clear, this keeps the storage.
  block.state = State::kPrivate;
  ++block.generation;
  unused_ids_.push_back(id);
}

}  // namespace lockstep
