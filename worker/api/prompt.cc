#include "worker/api/prompt.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include <nlohmann/json.hpp>

#include "worker/base/status.h"
#include "worker/text/detokenizer.h"

namespace lockstep {
namespace {

// Keeps the work of rendering a template in bounds.
constexpr size_t kMaxChatMessages = 16384;
constexpr size_t kJsonBytesPerMessage = 288;  // Apart from its text, which is moved there.

absl::Status Ask(const MemoryCheck& check, size_t bytes) {
  return check ? check(bytes) : absl::OkStatus();
}

absl::StatusOr<std::string> RenderChat(const ServedModel& model, ChatPrompt& chat,
                                       const MemoryCheck& check) {
  if (!model.chat_template.ok()) {
    return InvalidArgument("messages cannot be used, so send a plain prompt: ",
                           model.chat_template.status().message());
  }
  if (chat.messages.size() > kMaxChatMessages) {
    return InvalidArgument("messages has ", chat.messages.size(), " entries; the most allowed is ",
                           kMaxChatMessages);
  }
  const size_t json_bytes = chat.messages.size() * kJsonBytesPerMessage;
  RETURN_IF_ERROR(Ask(check, json_bytes));
  Json messages = Json::array();
  for (ChatMessage& message : chat.messages) {
    if (message.role.empty()) {
      return InvalidArgument("messages[", messages.size(),
                             "].role is empty; give one such as \"user\"");
    }
    messages.push_back(
        {{"role", std::move(message.role)}, {"content", std::move(message.content)}});
  }
  // A template counts its values' sizes, not their spare capacity or the allocator's headers.
  const auto check_values = [&](size_t bytes) { return Ask(check, json_bytes + 2 * bytes); };
  absl::StatusOr<std::string> text =
      (*model.chat_template)
          ->Render({{"messages", std::move(messages)},
                    {"add_generation_prompt", chat.add_generation_prompt}},
                   check_values);
  if (!text.ok()) return WithContext("messages", text.status());
  return text;
}

absl::StatusOr<std::vector<TokenId>> EncodeText(const ServedModel& model, absl::string_view field,
                                                absl::string_view text, bool add_special_tokens,
                                                std::optional<int> max_tokens,
                                                const MemoryCheck& check) {
  RETURN_IF_ERROR(RequireTokenizer(model, field));
  if (max_tokens && std::ssize(text) > int64_t{*max_tokens} * model.tokenizer->max_token_bytes()) {
    return InvalidArgument(field, " has ", text.size(), " bytes of text, but the context holds ",
                           *max_tokens, " tokens; shorten it");
  }
  absl::StatusOr<std::vector<TokenId>> ids =
      model.tokenizer->Encode(text, add_special_tokens, check);
  if (!ids.ok()) return WithContext(field, ids.status());
  return ids;
}

}  // namespace

absl::Status RequireTokenizer(const ServedModel& model, absl::string_view field) {
  if (model.tokenizer != nullptr) return absl::OkStatus();
  return InvalidArgument(field, " needs a tokenizer, and ", model.name,
                         " has none; it takes and gives token ids only");
}

absl::StatusOr<std::vector<TokenId>> EncodePrompt(const ServedModel& model, Prompt prompt,
                                                  std::optional<int> max_tokens,
                                                  const MemoryCheck& check) {
  if (const auto* text = std::get_if<TextPrompt>(&prompt)) {
    return EncodeText(model, "prompt", text->text, text->add_special_tokens, max_tokens, check);
  }
  if (auto* chat = std::get_if<ChatPrompt>(&prompt)) {
    ASSIGN_OR_RETURN(const std::string text, RenderChat(model, *chat, check));
    return EncodeText(model, "messages", text, chat->add_special_tokens, max_tokens,
                      [&](size_t bytes) { return Ask(check, text.capacity() + bytes); });
  }
  return std::get<std::vector<TokenId>>(std::move(prompt));
}

absl::StatusOr<std::string> DecodeTokens(const ServedModel& model, const RequestLimits& limits,
                                         std::span<const TokenId> ids, bool skip_special_tokens,
                                         const MemoryCheck& check) {
  RETURN_IF_ERROR(RequireTokenizer(model, "token_ids"));
  // Whatever the model or the tokenizer can give is taken back.
  const int num_ids = std::max(limits.vocab_size, model.tokenizer->size());
  size_t text_bytes = 0;
  for (const TokenId id : ids) {
    if (id < 0 || id >= num_ids) {
      return InvalidArgument("token_ids has the id ", id, ", but ids go from 0 to ", num_ids - 1);
    }
    text_bytes += model.tokenizer->Bytes(id).size();
  }
  if (text_bytes > kMaxRequestBytes) {
    return InvalidArgument("token_ids stands for ", text_bytes, " bytes of text; the most is ",
                           kMaxRequestBytes, ", so send it in parts");
  }
  // Each byte may turn into the three of U+FFFD, and a string that grows is copied.
  RETURN_IF_ERROR(Ask(check, text_bytes * 3 * 2));
  return Decode(*model.tokenizer, ids, skip_special_tokens);
}

}  // namespace lockstep
