#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <span>

#include <absl/strings/string_view.h>

#include "worker/text/id_list.h"
#include "worker/text/merge_rules.h"
#include "worker/text/vocabulary.h"
#include "worker/text/whole_chars.h"
#include "worker/text/word_cache.h"
#include "worker/text/words.h"

namespace lockstep {

// Byte-pair encoding of words. Any thread may call it.
class Bpe {
 public:
  struct Options {
    // Each byte of a word is a character, which the vocabulary spells in the byte-level alphabet.
    bool byte_level = false;
    // A character without a token becomes <0xNN> tokens, failing that `unknown`, or else nothing.
    bool byte_fallback = false;
    std::optional<TokenId> unknown;
    bool fuse_unknown = false;   // One `unknown` for a run of such characters.
    bool ignore_merges = false;  // A word that is in the vocabulary is that token.
  };

  // The state of encoding one text.
  struct Work {
    WordCache& cache;  // Of this Bpe's words only.
    IdList ids;
    IdList symbols{ids.memory()};
  };

  // `merges` come in order of rank, and name only tokens of `vocabulary`.
  Bpe(Vocabulary vocabulary, std::span<const Merge> merges, Options options);

  // Appends to `work.ids`. Unless they are byte-level, the words are valid UTF-8.
  void Encode(Words words, Work& work) const;

  // Puts the likeliest words into `cache`: the tokens with the lowest ids.
  void Prime(WordCache& cache) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  void FindCuts(std::span<const Merge> merges);
  bool SpellsEveryChar() const;

  // For words that are not in the cache. A part has no cut inside.
  void EncodeWord(absl::string_view word, const char* limit, Work& work) const;
  void EncodePart(absl::string_view part, Work& work) const;

  std::optional<TokenId> FindWhole(absl::string_view word, std::pmr::memory_resource* memory) const;
  void AppendBytes(absl::string_view word, IdList& symbols) const;
  void AppendChars(absl::string_view spelling, IdList& symbols) const;

  Vocabulary vocabulary_;
  Options options_;
  MergeRules rules_;
  std::array<TokenId, 0x800> short_chars_;  // By code point, for those of one or two bytes.
  std::array<TokenId, 256> fallback_bytes_;

  // If byte-level.
  std::array<TokenId, 256> byte_tokens_;
  std::optional<WholeChars> whole_chars_;

  // Where no merge joins a token that ends in one byte to a token that starts with the next, the
  // two sides can be encoded apart, and are more often in the cache. That makes words of the whole
  // text that a SentencePiece vocabulary sees, and characters of a script that few tokens cover.
  std::bitset<1 << 16> cuts_;  // By byte pair.
};

}  // namespace lockstep
