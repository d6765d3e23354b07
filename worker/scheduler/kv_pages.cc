#include "worker/scheduler/kv_pages.h"

#include <algorithm>
#include <utility>

namespace lockstep {

KvPages::KvPages(KvLayout layout, int num_pages, int num_slots)
    : layout_(std::move(layout)),
      pool_(num_pages),
      holdings_(num_slots, std::vector<Holding>(layout_.groups().size())) {}

bool KvPages::Cover(const Chunk& chunk, StepPlan& plan) {
  const std::vector<KvLayout::Group>& groups = layout_.groups();
  std::vector<Holding>& holdings = holdings_[chunk.slot];
  int num_missing = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    const Range needed = groups[i].BlocksFor(chunk.positions);
    DropBlocksBefore(needed.begin, groups[i], holdings[i]);
    num_missing += needed.end - holdings[i].blocks.end;
  }
  if (num_missing == 0) return true;
  if (num_missing > pool_.num_free()) return false;

  for (size_t i = 0; i < groups.size(); ++i) {
    const int end = groups[i].BlocksFor(chunk.positions).end;
    holdings[i].pages.resize(std::min(end, groups[i].num_entries));
    for (int& block = holdings[i].blocks.end; block < end; ++block) {
      const int page = holdings[i].pages[block % groups[i].num_entries] = pool_.Take();
      plan.pages.push_back({layout_.TableIndex(chunk.slot, groups[i], block), page});
    }
  }
  return true;
}

void KvPages::Release(int slot) {
  for (size_t i = 0; i < layout_.groups().size(); ++i) {
    Holding& holding = holdings_[slot][i];
    DropBlocksBefore(holding.blocks.end, layout_.groups()[i], holding);
    holding.blocks = {};
  }
}

void KvPages::DropBlocksBefore(int block, const KvLayout::Group& group, Holding& holding) {
  for (int& first = holding.blocks.begin; first < block; ++first) {
    pool_.Return(holding.pages[first % group.num_entries]);
  }
}

}  // namespace lockstep
