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

absl::StatusOr<std::string> RenderChat(const ServedModel& model, ChatPrompt& chat) {
  if (!model.chat_template.ok()) {
    return InvalidArgument("messages cannot be used, so send a plain prompt: ",
                           model.chat_template.status().message());
  }
  if (chat.messages.size() > kMaxChatMessages) {
    return InvalidArgument("messages has ", chat.messages.size(), " entries; the most allowed is ",
                           kMaxChatMessages);
  }
  Json messages = Json::array();
  for (ChatMessage& message : chat.messages) {
    if (message.role.empty()) {
      return InvalidArgument("messages[", messages.size(),
                             "].role is empty; give one such as \"user\"");
    }
    messages.push_back(
        {{"role", std::move(message.role)}, {"content", std::move(message.content)}});
  }
  absl::StatusOr<std::string> text =
      (*model.chat_template)
          ->Render({{"messages", std::move(messages)},
                    {"add_generation_prompt", chat.add_generation_prompt}});
  if (!text.ok()) return InvalidArgument("messages: ", text.status().message());
  return text;
}

absl::StatusOr<std::vector<TokenId>> EncodeText(const ServedModel& model, absl::string_view field,
                                                absl::string_view text, bool add_special_tokens,
                                                std::optional<int> max_tokens) {
  RETURN_IF_ERROR(RequireTokenizer(model, field));
  if (max_tokens && std::ssize(text) > int64_t{*max_tokens} * model.tokenizer->max_token_bytes()) {
    return InvalidArgument(field, " has ", text.size(), " bytes of text, but the context holds ",
                           *max_tokens, " tokens; shorten it");
  }
  absl::StatusOr<std::vector<TokenId>> ids = model.tokenizer->Encode(text, add_special_tokens);
  if (!ids.ok()) return InvalidArgument(field, ": ", ids.status().message());
  return ids;
}

}  // namespace

absl::Status RequireTokenizer(const ServedModel& model, absl::string_view field) {
  if (model.tokenizer != nullptr) return absl::OkStatus();
  return InvalidArgument(field, " needs a tokenizer, and ", model.name,
                         " has none; it takes and gives token ids only");
}

absl::StatusOr<std::vector<TokenId>> EncodePrompt(const ServedModel& model, Prompt prompt,
                                                  std::optional<int> max_tokens) {
  if (const auto* text = std::get_if<TextPrompt>(&prompt)) {
    return EncodeText(model, "prompt", text->text, text->add_special_tokens, max_tokens);
  }
  if (auto* chat = std::get_if<ChatPrompt>(&prompt)) {
    ASSIGN_OR_RETURN(const std::string text, RenderChat(model, *chat));
    return EncodeText(model, "messages", text, chat->add_special_tokens, max_tokens);
  }
  return std::get<std::vector<TokenId>>(std::move(prompt));
}

absl::StatusOr<std::string> DecodeTokens(const ServedModel& model, const RequestLimits& limits,
                                         std::span<const TokenId> ids, bool skip_special_tokens) {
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
  return Decode(*model.tokenizer, ids, skip_special_tokens);
}

}  // namespace lockstep
