#include "worker/text/word_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <absl/hash/hash.h>

namespace lockstep {

static_assert(std::endian::native == std::endian::little);

WordCache::WordCache(size_t bytes, std::pmr::memory_resource* memory)
    : sets_(bytes * 2 / 3 / sizeof(Set) + 1, memory),
      spills_(bytes / 3 / sizeof(TokenId), memory) {}

WordCache::Key WordCache::KeyOf(absl::string_view word) {
  if (word.size() >= sizeof(Key)) return {absl::HashOf(word), uint64_t{word.size()} << 56};
  std::array<char, sizeof(Key)> padded{};
  std::ranges::copy(word, padded.begin());
  return ShortKey(padded.data(), word.size());
}

bool WordCache::FindSlowly(Key key, absl::string_view word, IdList& ids) {
  Set& set = SetOf(key);
  if (set.older.Has(key)) std::swap(set.recent, set.older);
  const Entry& entry = set.recent;
  if (!entry.Has(key)) return false;
  const TokenId* found = entry.ids.data();
  if (entry.IsSpilled()) {
    uint64_t position = 0;
    std::memcpy(&position, &entry.ids, sizeof(position));
    if (spills_end_ - position > spills_.size()) return false;
    found = &spills_[position % spills_.size()];
    if (entry.IsLong() && std::memcmp(found + entry.num_ids, word.data(), word.size()) != 0) {
      return false;
    }
  }
  ids.Append({found, entry.num_ids});
  return true;
}

void WordCache::Add(absl::string_view word, std::span<const TokenId> ids) {
  if (word.size() > kMaxWordBytes) return;
  Entry entry{.key = KeyOf(word), .num_ids = static_cast<uint32_t>(ids.size())};
  if (entry.IsSpilled()) {
    const size_t size = ids.size() + (entry.IsLong() ? word.size() / sizeof(TokenId) + 1 : 0);
    if (size > spills_.size()) return;
    const size_t left_in_lap = spills_.size() - spills_end_ % spills_.size();
    const uint64_t position = spills_end_ + (size > left_in_lap ? left_in_lap : 0);
    spills_end_ = position + size;
    std::memcpy(&entry.ids, &position, sizeof(position));
    TokenId* const after_ids = std::ranges::copy(ids, &spills_[position % spills_.size()]).out;
    if (entry.IsLong()) std::memcpy(after_ids, word.data(), word.size());
  } else {
    std::ranges::copy(ids, entry.ids.begin());
  }
  Set& set = SetOf(entry.key);
  if (!set.recent.Has(entry.key)) set.older = set.recent;
  set.recent = entry;
}

}  // namespace lockstep
