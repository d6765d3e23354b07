#pragma once

#include <vector>

#include "kernels/types.h"
#include "worker/plan/kv_layout.h"
#include "worker/plan/step_plan.h"
#include "worker/scheduler/id_pool.h"

namespace lockstep {

// Which pages each slot holds. It counts pages; only the back ends know what is in them.
class KvPages {
 public:
  KvPages(KvLayout layout, int num_pages, int num_slots);

  const IdPool& pool() const { return pool_; }

  // Whether the free pages can take a new sequence as far as `num_tokens`.
  bool CanHold(int num_tokens) const { return layout_.PagesFor(num_tokens) <= pool_.num_free(); }

  // Makes `chunk.slot` hold just the blocks that `chunk` needs, and notes the new ones in `plan`.
  // Returns false, and takes nothing, if too few pages are free.
  bool Cover(const Chunk& chunk, StepPlan& plan);

  void Release(int slot);

 private:
  // One slot's blocks in one group.
  struct Holding {
    Range blocks;
    std::vector<int> pages;  // A ring, like the group's part of the page table.
  };

  void DropBlocksBefore(int block, const KvLayout::Group& group, Holding& holding);

  KvLayout layout_;
  IdPool pool_;
  std::vector<std::vector<Holding>> holdings_;  // [slot][group]
};

}  // namespace lockstep
