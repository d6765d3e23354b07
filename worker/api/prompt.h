// Between what clients send and token ids, for any front end. These take time in proportion to the
// text, so they belong on a WorkPool. Their `check` hears of all memory but that of the input.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/types.h"
#include "worker/api/served_model.h"
#include "worker/base/json.h"
#include "worker/base/memory_check.h"
#include "worker/scheduler/request.h"

namespace lockstep {

struct TextPrompt {
  std::string text;
  bool add_special_tokens = true;
  bool is_chat = false;
  bool opens_message =
      false;  // The answer is then a text of its own, and does not continue this one.
};

using Prompt = std::variant<TextPrompt, std::vector<TokenId>>;

// `request` is as RenderConversation takes it.
absl::StatusOr<TextPrompt> RenderChat(const ServedModel& model, Json& request,
                                      const MemoryCheck& check = {});

// Text that is too long for `max_tokens` however it splits is refused unread. Other text may still
// give more tokens than that. Errors blame `field`.
absl::StatusOr<std::vector<TokenId>> EncodePrompt(const ServedModel& model, absl::string_view field,
                                                  Prompt prompt, std::optional<int> max_tokens,
                                                  const MemoryCheck& check = {});

absl::StatusOr<std::string> DecodeTokens(const ServedModel& model, const RequestLimits& limits,
                                         absl::string_view field, std::span<const TokenId> ids,
                                         bool skip_special_tokens, const MemoryCheck& check = {});

// An InvalidField for the `field` that needs one, if the model has no tokenizer.
absl::Status RequireTokenizer(const ServedModel& model, absl::string_view field);

}  // namespace lockstep
