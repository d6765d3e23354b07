#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory_resource>
#include <span>
#include <vector>

#include "worker/text/id_list.h"
#include "worker/text/vocabulary.h"

namespace lockstep {

struct Merge {
  TokenId left;
  TokenId right;
  TokenId merged;
};

// The heart of byte-pair encoding: of all neighbours that a merge would join, join those of the
// lowest rank, the leftmost first, until there are none. Immutable: any thread may call it.
class MergeRules {
 public:
  static constexpr uint32_t kMaxMerges = (1 << 22) - 1;
  static constexpr uint32_t kNoRank = kMaxMerges;
  static constexpr int kBytesPerMerge = 21;

  // In order of rank. Of two for the same pair, the later one counts.
  explicit MergeRules(std::span<const Merge> merges);

  // Appends what `symbols` merge into. That takes linear time, unless the rules carry a change from
  // token to token over hundreds of symbols, and O(n log n) then.
  void Apply(std::span<const TokenId> symbols, IdList& ids) const;

  uint32_t RankOf(TokenId left, TokenId right) const {
    const uint64_t pair = Rule(left, right, 0);
    // Most pairs have no rule. The filter is small enough to stay in the cache, and sends nearly
    // all of those to the empty bucket, which is there too.
    const Place place = PlaceOf(pair);
    const bool may_exist = (filter_[place.home] & place.marks) == place.marks;
    for (const Bucket* bucket = buckets_.data() + (place.home & -size_t{may_exist});; ++bucket) {
      // Of the rule for this pair only the rank is left, and more of any other. With no branch on
      // what it loads, several look-ups wait for memory at once.
      uint64_t rank = kNoRank;
#pragma GCC unroll 8
      for (const uint64_t rule : bucket->rules) rank = std::min(rank, rule ^ pair);
      if (bucket->rules.back() == kNoRule || rank != kNoRank) [[likely]] {
        return rank;
      }
    }
  }

  TokenId MergedBy(uint32_t rank) const { return merged_[rank]; }

 private:
  // A rule is 64 bits: its left token, its right one, and its rank.
  static constexpr int kIdBits = 21;
  static constexpr int kRankBits = 22;
  static constexpr uint64_t kNoRule = UINT64_MAX;
  static_assert(Vocabulary::kMaxId < 1 << kIdBits && kNoRank == (1 << kRankBits) - 1);

  // One cache line, filled from the front. A full one overflows into the next.
  struct alignas(64) Bucket {
    Bucket() { rules.fill(kNoRule); }

    std::array<uint64_t, 8> rules;
  };

  static uint64_t Rule(uint64_t left, uint64_t right, uint32_t rank) {
    return (left << kIdBits | right) << kRankBits | rank;
  }

  struct Place {
    size_t home;     // A bucket, but never the first.
    uint32_t marks;  // Two bits of the home's filter.
  };

  Place PlaceOf(uint64_t rule) const {
    const uint64_t hash = (rule >> kRankBits) * 0x9E3779B97F4A7C15;
    return {1 + ((hash >> 32) * num_homes_ >> 32),
            1U << (hash >> 27) % 32 | 1U << (hash >> 22) % 32};
  }

  // All four leave each token in the place of its first symbol, and kNoToken in the others. The
  // second fails if its windows prove too narrow.
  void MergeInto(std::span<TokenId> tokens, std::span<const TokenId> symbols,
                 std::pmr::memory_resource* memory) const;
  bool MergeInWindows(std::span<TokenId> tokens, std::span<const TokenId> symbols,
                      std::pmr::memory_resource* memory) const;
  void MergeByScanning(std::span<TokenId> symbols) const;
  void MergeWithHeap(std::span<TokenId> symbols, std::pmr::memory_resource* memory) const;

  size_t num_homes_;
  std::pmr::vector<Bucket>
      buckets_;  // An empty one, the homes, and then as many as it takes to end with room.
  std::vector<uint32_t> filter_;  // By bucket, the marks of the rules that have it as their home.
  std::vector<TokenId> merged_;   // By rank, and one more so that it is never empty.
};

}  // namespace lockstep
