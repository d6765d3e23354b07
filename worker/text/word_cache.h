#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <span>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/text/id_list.h"

namespace lockstep {

// The ids of recent words, in a fixed amount of memory. For one thread at a time.
class WordCache {
 public:
  WordCache(size_t bytes, std::pmr::memory_resource* memory);

  size_t max_words() const { return 2 * sets_.size(); }

  // Starts to load what Find will read first.
  [[gnu::always_inline]] void Prefetch(absl::string_view word, const char* limit) {
    if (!IsShort(word, limit)) return;
    __builtin_prefetch(&SetOf(ShortKey(word.data(), word.size())));
  }

  // Appends the ids of `word`, if they are here. The bytes after it may be read up to `limit`.
  [[gnu::always_inline]] bool Find(absl::string_view word, const char* limit, IdList& ids) {
    if (!IsShort(word, limit)) [[unlikely]] {
      return word.size() <= kMaxWordBytes && FindSlowly(KeyOf(word), word, ids);
    }
    // Most words of most texts end here, after one load from memory and without a branch missed.
    const Key key = ShortKey(word.data(), word.size());
    const Entry& entry = SetOf(key).recent;
    if (!entry.Has(key) || entry.num_ids > entry.ids.size()) [[unlikely]] {
      return FindSlowly(key, word, ids);
    }
    std::memcpy(ids.Spare(entry.ids.size()), &entry.ids, sizeof(entry.ids));
    ids.Extend(entry.num_ids);
    return true;
  }

  // For a word that Find has just missed.
  void Add(absl::string_view word, std::span<const TokenId> ids);

 private:
  static constexpr size_t kMaxWordBytes = 255;

  // The last byte is the word's size. Before it comes the word itself or, if that is long, a hash.
  using Key = std::array<uint64_t, 2>;

  struct Entry {
    bool Has(const Key& other) const { return ((key[0] ^ other[0]) | (key[1] ^ other[1])) == 0; }
    bool IsLong() const { return key[1] >> 56 >= sizeof(Key); }
    bool IsSpilled() const { return IsLong() || num_ids > ids.size(); }

    Key key;
    std::array<TokenId, 3> ids;  // If spilled, these bytes hold where it starts in `spills_`.
    uint32_t num_ids;
  };

  struct alignas(64) Set {
    Entry recent;
    Entry older;
  };

  // By size, the bits of a key that hold the word, on a little-endian machine.
  static constexpr std::array<Key, sizeof(Key)> kWordBits = [] {
    std::array<Key, sizeof(Key)> bits{};
    for (size_t size = 0; size < bits.size(); ++size) {
      for (size_t i = 0; i < size; ++i) bits[size][i / 8] |= uint64_t{0xFF} << i % 8 * 8;
    }
    return bits;
  }();

  static bool IsShort(absl::string_view word, const char* limit) {
    return word.size() < sizeof(Key) && limit - word.data() >= int{sizeof(Key)};
  }

  // Reads a whole key's worth of `bytes`.
  static Key ShortKey(const char* bytes, uint64_t size) {
    Key key;
    std::memcpy(&key, bytes, sizeof(key));
    return {key[0] & kWordBits[size][0], (key[1] & kWordBits[size][1]) | size << 56};
  }
  static Key KeyOf(absl::string_view word);

  Set& SetOf(const Key& key) {
    const uint64_t hash = (key[0] ^ key[1] * 0xC2B2AE3D27D4EB4F) * 0x9E3779B97F4A7C15;
    return sets_[(hash >> 32) * sets_.size() >> 32];
  }

  bool FindSlowly(Key key, absl::string_view word, IdList& ids);

  std::pmr::vector<Set> sets_;

  // A ring of what entries have no room for: the ids, and then a long word itself. Positions count
  // on from lap to lap, which tells what has been overwritten.
  std::pmr::vector<TokenId> spills_;
  uint64_t spills_end_ = 0;
};

}  // namespace lockstep
