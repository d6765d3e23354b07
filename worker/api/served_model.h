#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/api/options.h"
#include "worker/checkpoint/generation_config.h"
#include "worker/text/chat/chat_template.h"
#include "worker/text/tokenizer.h"

namespace lockstep {

// The part of a model that only rank 0 needs: how it reads and writes text. Immutable.
struct ServedModel {
  // Without `needs_tokenizer`, a folder that has none gives a model that takes token ids only.
  static absl::StatusOr<ServedModel> Load(const std::filesystem::path& folder,
                                          const std::string& source,
                                          const ModelOverrides& overrides, bool needs_tokenizer);

  // One line: the parsers that were chosen, or why chat is refused.
  void LogChatSupport() const;

  // All are valid UTF-8.
  std::string source;              // MODEL as it was typed.
  std::vector<std::string> names;  // What clients may call it: the overrides', or else `source`.
  std::string name;                // The first of them, which answers carry.

  GenerationConfig generation;  // Its EOS ids include the tokenizer's.
  std::unique_ptr<Tokenizer> tokenizer;
  absl::StatusOr<std::unique_ptr<ChatTemplate>> chat_template;  // Or why chat is refused.
  ReplyFormat reply_format;
};

}  // namespace lockstep
