#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_set.h>
#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "kernels/types.h"

namespace lockstep {

// A string per token id, packed into one buffer. An id that was never set has the empty string.
class TokenStrings {
 public:
  void Set(TokenId id, absl::string_view text);

  absl::string_view operator[](TokenId id) const {
    if (id < 0 || id >= size()) return {};
    return {buffer_.data() + spans_[id].offset, spans_[id].size};
  }

  // One more than the largest id.
  int size() const { return static_cast<int>(spans_.size()); }

 private:
  struct Span {
    uint32_t offset = 0;
    uint32_t size = 0;
  };

  std::string buffer_;
  std::vector<Span> spans_;
};

// Token ids and their spellings, both ways.
class Vocabulary {
 public:
  // Tables are indexed by id, so this bounds their memory.
  static constexpr TokenId kMaxId = (1 << 21) - 1;

  Vocabulary() : Vocabulary(0) {}
  explicit Vocabulary(size_t expected_tokens);

  // Fails if the spelling or the id is taken.
  absl::Status Add(absl::string_view spelling, TokenId id);

  std::optional<TokenId> Find(absl::string_view spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? std::nullopt : std::optional(*found);
  }

  const TokenStrings& spellings() const { return *spellings_; }
  int num_tokens() const { return num_tokens_; }
  size_t max_spelling_bytes() const { return max_spelling_bytes_; }

 private:
  // Hashes and compares an id as its spelling, so that the index holds four bytes a token.
  struct BySpelling {
    using is_transparent = void;

    absl::string_view Spelling(TokenId id) const { return (*spellings)[id]; }
    absl::string_view Spelling(absl::string_view spelling) const { return spelling; }
    size_t operator()(auto key) const { return absl::HashOf(Spelling(key)); }
    bool operator()(auto a, auto b) const { return Spelling(a) == Spelling(b); }

    const TokenStrings* spellings;
  };

  std::unique_ptr<TokenStrings> spellings_;  // Stays where `ids_` points when this object moves.
  absl::flat_hash_set<TokenId, BySpelling, BySpelling> ids_;
  int num_tokens_ = 0;
  size_t max_spelling_bytes_ = 0;
};

}  // namespace lockstep
