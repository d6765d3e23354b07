#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/base/utf8.h"
#include "worker/text/byte_level.h"
#include "worker/text/merge_rules.h"
#include "worker/text/vocabulary.h"

namespace lockstep {

// Under a byte-level vocabulary, most merges in a non-Latin text only put characters back together.
// This knows where one may start out whole, with the same result. Say that its bytes are joined by
// merges up to rank R. Until they are, no merge of a higher rank happens anywhere in the word. So
// it is enough that every merge which takes the whole character, or could take a fragment of it
// from either side, has a rank above R.
class WholeChars {
 public:
  static constexpr size_t kMaxCharBytes = 3;

  // `byte_tokens` is by byte, with kNoToken for a byte that has none.
  WholeChars(const TokenStrings& spellings, std::span<const TokenId, 256> byte_tokens,
             std::span<const Merge> merges, const MergeRules& rules);

  // The token for the character at `begin` of `word`, or kNoToken if its bytes must start out
  // apart. `word` is any part of a valid text. The answer holds only if each of its bytes has a
  // token.
  TokenId Find(absl::string_view word, size_t begin) const {
    absl::string_view rest(word.data() + begin, word.size() - begin);
    if (static_cast<uint8_t>(rest[0]) < 0xC0) return kNoToken;
    const size_t size = CharSize(rest[0]);
    if (size > std::min(kMaxCharBytes, rest.size())) return kNoToken;
    const Char& found = chars_[places_[PopFirstChar(rest)]];
    const auto is_safe = [&](size_t at) {
      return at == 0 || at == word.size() ||
             found.last_rank < theft_ranks_[BytePair(word[at - 1], word[at])];
    };
    return is_safe(begin) && is_safe(begin + size) ? found.id : kNoToken;
  }

 private:
  struct Char {
    TokenId id = kNoToken;
    uint32_t last_rank = 0;  // R
  };

  std::vector<Char> chars_;       // The first stands for all that are not here.
  std::vector<uint16_t> places_;  // In `chars_`, by code point.
  // By the pair of bytes where it joins, the lowest rank of a merge that takes a fragment.
  std::vector<uint32_t> theft_ranks_;
};

}  // namespace lockstep
