#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/text/tokenizer_spec.h"

namespace lockstep {

// What a folder without tokenizer.json says beside its vocabulary, in tokenizer_config.json,
// special_tokens_map.json, added_tokens.json and config.json. Each of those is optional.
struct TokenizerConfig {
  static absl::StatusOr<TokenizerConfig> Read(const std::filesystem::path& folder);

  // Gives `role` to the token, if the files are silent about that role and `vocabulary` has it.
  void SetDefault(const std::string& role, const std::string& token, const Vocabulary& vocabulary);

  // Sets the added tokens of `spec`, which has its vocabulary, and those that go around a text.
  void AddTokensTo(TokenizerSpec& spec) const;

  std::string class_name;  // Of transformers, less its "Fast". Either may be empty.
  std::string model_type;

  std::optional<bool> add_bos_token;
  std::optional<bool> add_eos_token;
  std::optional<bool> add_prefix_space;
  std::optional<bool> legacy;

  bool has_added_tokens_decoder = false;  // Even an empty one.
  std::map<TokenId, AddedToken> numbered_tokens;

  // Special tokens, without ids. A role is a key such as "bos_token"; null leaves it no content.
  std::map<std::string, AddedToken> tokens_by_role;
  std::vector<AddedToken> other_special_tokens;
};

}  // namespace lockstep
