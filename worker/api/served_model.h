#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "worker/checkpoint/generation_config.h"
#include "worker/text/chat_template.h"
#include "worker/text/tokenizer.h"

namespace lockstep {

// The part of a model that only rank 0 needs: how it reads and writes text. Immutable.
struct ServedModel {
  // Without `needs_tokenizer`, a folder that has none gives a model that takes token ids only.
  static absl::StatusOr<ServedModel> Load(std::string name, const std::filesystem::path& folder,
                                          bool needs_tokenizer);

  std::string name;
  GenerationConfig generation;  // Its EOS ids include the tokenizer's.
  std::unique_ptr<Tokenizer> tokenizer;
  absl::StatusOr<std::unique_ptr<ChatTemplate>> chat_template;  // Or why chat is refused.
};

}  // namespace lockstep
