// How sequences map to KV pages. The scheduler, the memory plan and the back ends all ask here.
//
// A block is kBlockTokens consecutive positions of a sequence. Layers of one kind form groups, all
// of the same size, and a page holds one block for one group. So all pages are equal and one pool
// serves every kind of layer, while a sliding group gives up the blocks behind its window.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/kv_block.h"
#include "kernels/types.h"
#include "worker/checkpoint/model_config.h"

namespace lockstep {

struct StepLimits {
  int max_model_len;
  int max_num_seqs;
  int max_num_tokens;  // In one step.

  // In one step, from cached prefixes and swap space. Any one sequence fits.
  int max_restored_tokens() const { return std::max(max_model_len, 1 << 15); }
};

class KvLayout {
 public:
  struct Group {
    int window;  // Keys that a query sees; max_model_len for full attention.
    // The group's part of a slot's row of the page table. It is a ring: block b has the entry
    // first_entry + b % num_entries, and no sequence holds more blocks than that at once.
    int first_entry;
    int num_entries;

    // The blocks that queries at `positions` read or write.
    Range BlocksFor(Range positions) const;
  };

  struct Layer {
    int group;
    int index_in_page;
  };

  KvLayout(const std::vector<LayerKind>& layers, int window, const StepLimits& limits);

  const std::vector<Group>& groups() const { return groups_; }
  // For each kind of layer that the model has, its groups, which differ only in first_entry.
  const std::vector<Range>& kinds() const { return kinds_; }
  const Layer& layer(int index) const { return layers_[index]; }
  const Group& GroupOf(int layer) const { return groups_[layers_[layer].group]; }
  int layers_per_page() const { return layers_per_page_; }

  // The most pages that a sequence holds at any time on its way to `num_tokens`.
  int PagesFor(int num_tokens) const;

  // The pages that a sequence holds while it computes `positions`.
  int PagesAt(Range positions) const;

  // The most entries of the page table that one step changes.
  int64_t max_assignments() const { return max_assignments_; }

  // Every rank keeps a page table, with a row for each slot (a running sequence).
  int entries_per_slot() const { return entries_per_slot_; }
  int64_t TableSize() const { return int64_t{num_slots_} * entries_per_slot_; }
  int64_t TableIndex(int slot, const Group& group, int block) const {
    return int64_t{slot} * entries_per_slot_ + group.first_entry + block % group.num_entries;
  }

 private:
  std::vector<Group> groups_;
  std::vector<Range> kinds_;
  std::vector<Layer> layers_;
  int layers_per_page_;
  int num_slots_;
  int entries_per_slot_ = 0;
  int64_t max_assignments_;
};

}  // namespace lockstep
