// Between what clients send and token ids, for any front end. These take time in proportion to the
// text, so they belong on a WorkPool. Their `check` hears of all memory but that of the input.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/types.h"
#include "worker/api/options.h"
#include "worker/api/served_model.h"
#include "worker/scheduler/request.h"
#include "worker/text/memory_check.h"

namespace lockstep {

struct TextPrompt {
  std::string text;
  bool add_special_tokens = true;
};

struct ChatMessage {
  std::string role;
  std::string content;
};

struct ChatPrompt {
  std::vector<ChatMessage> messages;
  bool add_generation_prompt = true;
  bool add_special_tokens = false;  // The template writes its own.
};

using Prompt = std::variant<TextPrompt, ChatPrompt, std::vector<TokenId>>;

// Text that is too long for `max_tokens` however it splits is refused unread. Other text may still
// give more tokens than that.
absl::StatusOr<std::vector<TokenId>> EncodePrompt(const ServedModel& model, Prompt prompt,
                                                  std::optional<int> max_tokens,
                                                  const MemoryCheck& check = {});

absl::StatusOr<std::string> DecodeTokens(const ServedModel& model, const RequestLimits& limits,
                                         std::span<const TokenId> ids, bool skip_special_tokens,
                                         const MemoryCheck& check = {});

// kInvalidArgument, naming the `field` that needs one, if the model has no tokenizer.
absl::Status RequireTokenizer(const ServedModel& model, absl::string_view field);

}  // namespace lockstep
