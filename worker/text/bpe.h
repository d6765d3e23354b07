#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/strings/string_view.h>

#include "kernels/types.h"
#include "worker/text/vocabulary.h"

namespace lockstep {

// Byte-pair encoding of one word at a time. Any thread may call it.
class Bpe {
 public:
  struct Merge {
    TokenId left;
    TokenId right;
    TokenId merged;
  };

  struct Options {
    // A character without a token becomes <0xNN> tokens, failing that `unknown`, or else nothing.
    bool byte_fallback = false;
    std::optional<TokenId> unknown;
    bool fuse_unknown = false;   // One `unknown` for a run of such characters.
    bool ignore_merges = false;  // A word that is in the vocabulary is that token.
  };

  // `merges` come in order of rank, and name only tokens of `vocabulary`.
  Bpe(Vocabulary vocabulary, std::span<const Merge> merges, Options options);

  // Appends the ids of `word`, which is valid UTF-8, in O(n log n). Working memory comes from where
  // that of `ids` does.
  void Encode(absl::string_view word, std::pmr::vector<TokenId>& ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr TokenId kNoToken = -1;
  static constexpr uint32_t kNoRank = UINT32_MAX;

  struct Rule {
    uint32_t rank = kNoRank;
    TokenId merged = kNoToken;
  };

  static uint64_t Pair(uint32_t left, uint32_t right) { return uint64_t{left} << 32 | right; }
  static size_t BytePair(uint8_t left, uint8_t right) { return left << 8 | right; }

  Rule FindRule(TokenId left, TokenId right) const;
  bool SpellsEveryChar() const;
  void EncodePart(absl::string_view part, std::pmr::vector<TokenId>& ids) const;
  void AppendChars(absl::string_view text, std::pmr::vector<TokenId>& ids) const;

  // Both merge `symbols` in place, and return how many are left.
  size_t MergeByScanning(std::span<TokenId> symbols) const;
  size_t MergeWithHeap(std::span<TokenId> symbols, std::pmr::memory_resource* memory) const;

  Vocabulary vocabulary_;
  Options options_;
  absl::flat_hash_map<uint64_t, Rule> rules_;  // By pair.
  std::array<TokenId, 0x800> short_chars_;     // By code point, for those of one or two bytes.
  std::array<TokenId, 256> fallback_bytes_;

  // SentencePiece vocabularies see a whole text as one word. Where no merge joins a token that ends
  // in one byte to a token that starts with the next, its two sides can be encoded apart.
  bool cuts_words_ = false;
  std::bitset<1 << 16> joinable_;  // By byte pair.

  // By id: the token's spelling is known to merge back into that one token. Most words are such a
  // token, and then cost one look-up. Learned on first use, as trying all would slow start-up.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

}  // namespace lockstep
