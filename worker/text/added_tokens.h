#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "worker/text/id_list.h"

namespace lockstep {

// A token that is cut out of the text whole, before BPE.
struct AddedToken {
  std::string content;  // Not empty.
  TokenId id = 0;
  bool special = false;      // Decoding may skip it.
  bool normalized = false;   // Its normalized spelling is sought in the normalized text.
  bool single_word = false;  // It does not match next to a letter, a digit or an underscore.
  bool lstrip = false;       // It absorbs the white space before it,
  bool rstrip = false;       // or after it.
};

// Finds added tokens in a text: the leftmost first, and the longest of those.
class AddedTokenFinder {
 public:
  // Makes `spelling` stand for `token`, unless it already stands for another.
  void Add(absl::string_view spelling, const AddedToken& token);

  // Appends the ids of the tokens in `text`, which is valid UTF-8. `encode_between` is called in
  // turn with each part of `text` that lies between them, and appends that part's ids.
  absl::Status Encode(absl::string_view text, IdList& ids,
                      absl::FunctionRef<absl::Status(absl::string_view)> encode_between) const;

 private:
  struct Match {
    size_t begin;
    size_t end;
    const AddedToken* token;
  };

  std::optional<Match> Find(absl::string_view text, size_t start) const;
  std::optional<Match> LongestAt(absl::string_view text, size_t begin) const;

  static uint64_t Edge(uint32_t node, uint8_t byte) { return uint64_t{node} << 8 | byte; }

  // A trie of the spellings, whose root is node 0.
  absl::flat_hash_map<uint64_t, uint32_t> children_;  // By edge.
  absl::flat_hash_map<uint32_t, AddedToken> tokens_;  // By node.
  std::string first_bytes_;                           // Each once.
};

}  // namespace lockstep
