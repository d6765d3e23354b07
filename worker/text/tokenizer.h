#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/types.h"

namespace lockstep {

// Turns text into the ids that Hugging Face's `tokenizers` gives for the same tokenizer.json.
// Immutable: any thread may call it.
class Tokenizer {
 public:
  // Reads `folder`/tokenizer.json.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(const std::filesystem::path& folder);
  ~Tokenizer();

  // Fails on text that is not UTF-8.
  absl::StatusOr<std::vector<TokenId>> Encode(absl::string_view text,
                                              bool add_special_tokens) const;

  std::optional<TokenId> Find(absl::string_view token) const;

  // One more than the largest id. A model's vocabulary may be larger or smaller.
  int size() const;

  // The most bytes of input that one token can stand for, to refuse a huge text unread.
  int max_token_bytes() const;

  // The bytes that a token adds in the middle of a text; empty for an id without a token.
  absl::string_view Bytes(TokenId id) const;
};

}  // namespace lockstep
