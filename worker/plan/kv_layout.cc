#include "worker/plan/kv_layout.h"

#include <algorithm>
#include <numeric>

namespace lockstep {

Range KvLayout::Group::BlocksFor(Range positions) const {
  return {std::max(positions.begin + 1 - window, 0) / kBlockTokens,
          CeilDiv(positions.end, kBlockTokens)};
}

KvLayout::KvLayout(const std::vector<LayerKind>& layers, int window, const StepLimits& limits)
    : layers_(layers.size()), num_slots_(limits.max_num_seqs) {
  layers_per_page_ = static_cast<int>(std::gcd(std::ranges::count(layers, LayerKind::kFull),
                                               std::ranges::count(layers, LayerKind::kSliding)));
  const int max_len = limits.max_model_len;
  for (const LayerKind kind : {LayerKind::kFull, LayerKind::kSliding}) {
    const int keys_seen = kind == LayerKind::kFull ? max_len : std::min(window, max_len);
    // A chunk needs its own keys and its first query's window, which may start anywhere in a block.
    const int64_t reach = int64_t{keys_seen} - 1 + limits.max_num_tokens + (kBlockTokens - 1);
    const int num_entries =
        CeilDiv(static_cast<int>(std::min<int64_t>(reach, max_len)), kBlockTokens);
    const int first_group = static_cast<int>(groups_.size());
    int count = 0;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      if (layers[layer] != kind) continue;
      const int index_in_page = count++ % layers_per_page_;
      if (index_in_page == 0) {
        groups_.push_back({keys_seen, entries_per_slot_, num_entries});
        entries_per_slot_ += num_entries;
      }
      layers_[layer] = {static_cast<int>(groups_.size()) - 1, index_in_page};
    }
    if (count > 0) kinds_.push_back({first_group, static_cast<int>(groups_.size())});
  }
  // What a sequence restores and then computes may end in part of a block.
  const int64_t num_tokens = int64_t{limits.max_num_tokens} + limits.max_restored_tokens();
  max_assignments_ = (num_tokens / kBlockTokens + num_slots_) * std::ssize(groups_);
}

int KvLayout::PagesFor(int num_tokens) const {
  int num_pages = 0;
  for (const Range kind : kinds_) {
    num_pages +=
        kind.size() * std::min(CeilDiv(num_tokens, kBlockTokens), groups_[kind.begin].num_entries);
  }
  return num_pages;
}

int KvLayout::PagesAt(Range positions) const {
  int num_pages = 0;
  for (const Range kind : kinds_) {
    num_pages += kind.size() * groups_[kind.begin].BlocksFor(positions).size();
  }
  return num_pages;
}

}  // namespace lockstep
