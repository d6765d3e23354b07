#pragma once

#include <utility>
#include <vector>

#include <absl/strings/string_view.h>

#include "kernels/types.h"
#include "worker/text/normalizer.h"
#include "worker/text/vocabulary.h"

namespace lockstep {

// The decoder of tokenizer.json, in the order in which its steps apply.
struct DecoderRules {
  Normalizer replacements;      // On each token's spelling.
  bool byte_level = false;      // Spellings are in the byte-level alphabet.
  bool byte_fallback = false;   // <0xNN> is one byte.
  int num_stripped_spaces = 0;  // At the start of the whole text.
};

// What each token decodes to, worked out at load.
class TokenDecoder {
 public:
  explicit TokenDecoder(DecoderRules rules) : rules_(std::move(rules)) {}

  void Set(TokenId id, absl::string_view spelling, bool special);

  // All three take any id.
  absl::string_view Bytes(TokenId id) const { return bytes_[id]; }
  bool IsSpecial(TokenId id) const { return id >= 0 && id < size() && is_special_[id]; }
  bool IsFallbackByte(TokenId id) const { return id >= 0 && id < size() && is_fallback_byte_[id]; }

  int size() const { return bytes_.size(); }
  int num_stripped_spaces() const { return rules_.num_stripped_spaces; }

 private:
  DecoderRules rules_;
  TokenStrings bytes_;
  std::vector<bool> is_special_;
  std::vector<bool> is_fallback_byte_;
};

}  // namespace lockstep
