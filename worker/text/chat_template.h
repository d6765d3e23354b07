#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "worker/base/json.h"

namespace lockstep {

// A model's own Jinja chat template, rendered as `transformers` does. Immutable: any thread may
// call it.
class ChatTemplate {
 public:
  // kNotFound if the model has none; another error if it has one that cannot be parsed.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const std::filesystem::path& folder);
  ~ChatTemplate();

  // `variables` is an object: "messages", "add_generation_prompt", and any others, such as "tools".
  // The special tokens (bos_token and the like) are added to them. The text carries its own
  // special tokens, so encode it without adding any.
  absl::StatusOr<std::string> Render(const Json& variables) const;
};

// The `eos_token` of tokenizer_config.json, or "" if there is none.
absl::StatusOr<std::string> ReadEosToken(const std::filesystem::path& folder);

}  // namespace lockstep
