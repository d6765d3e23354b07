#include "worker/api/prompt.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "worker/api/options.h"
#include "worker/base/invalid_field.h"
#include "worker/text/chat/conversation.h"
#include "worker/text/detokenizer.h"

namespace lockstep {

absl::Status RequireTokenizer(const ServedModel& model, absl::string_view field) {
  if (model.tokenizer != nullptr) return absl::OkStatus();
  return InvalidField(field, " needs a tokenizer, and ", model.name,
                      " has none; it takes and gives token ids only");
}

absl::StatusOr<TextPrompt> RenderChat(const ServedModel& model, Json& request,
                                      const MemoryCheck& check) {
  if (!model.chat_template.ok()) {
    return InvalidField("messages", " cannot be used, so send a plain prompt: ",
                        model.chat_template.status().message());
  }
  const bool opens_message = !ContinuesFinalMessage(request);
  ASSIGN_OR_RETURN(std::string text, RenderConversation(**model.chat_template, request, check));
  // The template writes its own special tokens.
  return TextPrompt{.text = std::move(text),
                    .add_special_tokens = false,
                    .is_chat = true,
                    .opens_message = opens_message};
}

absl::StatusOr<std::vector<TokenId>> EncodePrompt(const ServedModel& model, absl::string_view field,
                                                  Prompt prompt, std::optional<int> max_tokens,
                                                  const MemoryCheck& check) {
  if (auto* ids = std::get_if<std::vector<TokenId>>(&prompt)) return std::move(*ids);
  const auto& [text, add_special_tokens, is_chat, opens_message] = std::get<TextPrompt>(prompt);
  RETURN_IF_ERROR(RequireTokenizer(model, field));
  if (max_tokens && std::ssize(text) > int64_t{*max_tokens} * model.tokenizer->max_token_bytes()) {
    return InvalidField(field, " has ", text.size(),
                        " bytes of text, but this model's maximum context length is ", *max_tokens,
                        " tokens; shorten it");
  }
  absl::StatusOr<std::vector<TokenId>> ids = model.tokenizer->Encode(
      text, add_special_tokens, OnTopOf(is_chat ? text.capacity() : 0, check));
  if (!ids.ok()) return InField(field, ids.status());
  return ids;
}

absl::StatusOr<std::string> DecodeTokens(const ServedModel& model, const RequestLimits& limits,
                                         absl::string_view field, std::span<const TokenId> ids,
                                         bool skip_special_tokens, const MemoryCheck& check) {
  RETURN_IF_ERROR(RequireTokenizer(model, field));
  // Whatever the model or the tokenizer can give is taken back.
  const int num_ids = std::max(limits.vocab_size, model.tokenizer->size());
  size_t text_bytes = 0;
  for (const TokenId id : ids) {
    if (id < 0 || id >= num_ids) {
      return InvalidField(field, " has the id ", id, ", but ids go from 0 to ", num_ids - 1);
    }
    text_bytes += model.tokenizer->Bytes(id).size();
  }
  if (text_bytes > kMaxRequestBytes) {
    return InvalidField(field, " stands for ", text_bytes, " bytes of text; the most is ",
                        kMaxRequestBytes, ", so send it in parts");
  }
  // Each byte may turn into the three of U+FFFD, and a string that grows is copied.
  if (check) RETURN_IF_ERROR(check(text_bytes * 3 * 2));
  return Decode(*model.tokenizer, ids, skip_special_tokens);
}

}  // namespace lockstep
