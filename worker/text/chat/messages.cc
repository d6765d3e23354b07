#include "worker/text/chat/messages.h"

#include <string>
#include <utility>

#include <absl/strings/ascii.h>

#include "worker/base/invalid_field.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/text/chat/conversation.h"

namespace lockstep {
namespace {

constexpr size_t kJsonBytesPerPart = 288;  // Apart from its text, which is moved there.

Json TextPart(std::string text) {
  Json part = ObjectWithRoom(2);
  AppendMember(part, "type", "text");
  AppendMember(part, "text", std::move(text));
  return part;
}

absl::StatusOr<std::string> TextOfPart(ChatField part) {
  if (part.value.is_string()) return std::move(part.text());
  RETURN_IF_ERROR(part.ExpectObject());
  ChatField type = part.Take("type");
  RETURN_IF_ERROR(type.ExpectString());
  const std::string& kind = type.text();
  if (kind != "text" && kind != "input_text" && kind != "output_text" && kind != "refusal") {
    return InvalidField(type.path, " is ", Quoted(kind),
                        ", but images, audio and files are not supported; send \"text\" only");
  }
  ChatField text = part.Take(kind == "refusal" ? "refusal" : "text");
  RETURN_IF_ERROR(text.ExpectString());
  return std::move(text.text());
}

class MessageConverter {
 public:
  MessageConverter(const TemplateTraits& traits, MemoryAccount& memory)
      : traits_(traits), memory_(memory) {}

  absl::StatusOr<Json> Convert(ChatField message) {
    RETURN_IF_ERROR(message.ExpectObject());
    ChatField role = message.Take("role");
    RETURN_IF_ERROR(role.ExpectString());
    if (role.text().empty()) return InvalidField(role.path, " is empty; give one such as \"user\"");
    if (role.text() == "developer" && !traits_.knows_developer_role) role.value = "system";
    if (const ChatField audio = message.Take("audio")) {
      return InvalidField(audio.path, " is not supported; send text only");
    }
    if (const ChatField call = message.Take("function_call")) {
      return InvalidField(call.path, " is not supported; send tool_calls");
    }
    ChatField content = message.Take("content");
    if (ChatField refusal = message.Take("refusal"); refusal && !content)
      content = std::move(refusal);
    ChatField reasoning = message.Take("reasoning_content");
    for (const char* other_name : {"thinking", "reasoning"}) {
      if (!reasoning) reasoning = message.Take(other_name);
    }

    Json result = ObjectWithRoom(message.value.size() + (reasoning ? 3 : 0) + (content ? 0 : 1));
    ASSIGN_OR_RETURN(Json converted, ConvertContent(std::move(content), role.text()));
    AppendMember(result, "role", std::move(role.value));
    AppendMember(result, "content", std::move(converted));
    if (ChatField calls = message.Take("tool_calls")) {
      RETURN_IF_ERROR(calls.ExpectList());
      for (size_t i = 0; i < calls.value.size(); ++i) {
        ASSIGN_OR_RETURN(calls.value[i], ConvertCall(calls.TakeItem(i)));
      }
      // Templates take the key itself to mean that there are calls.
      if (!calls.value.empty()) AppendMember(result, "tool_calls", std::move(calls.value));
    }
    for (const char* key : {"tool_call_id", "name"}) {
      RETURN_IF_ERROR(MoveString(message, key, result));
    }
    if (reasoning) {
      RETURN_IF_ERROR(reasoning.ExpectString());
      RETURN_IF_ERROR(memory_.Keep(3 * reasoning.text().size()));
      for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {  // Each has readers.
        AppendMember(result, key, reasoning.value);
      }
    }
    return result;
  }

 private:
  absl::StatusOr<Json> ConvertContent(ChatField content, const std::string& role) {
    std::string text;
    if (content.value.is_string()) {
      text = std::move(content.text());
    } else if (content) {
      RETURN_IF_ERROR(content.Expect(content.value.is_array(), "a string or a list of parts"));
      const bool keeps_parts = traits_.roles_reading_parts.contains(role);
      for (size_t i = 0; i < content.value.size(); ++i) {
        ASSIGN_OR_RETURN(std::string part, TextOfPart(content.TakeItem(i)));
        RETURN_IF_ERROR(memory_.Keep(keeps_parts ? kJsonBytesPerPart : 2 * (part.size() + 1)));
        if (keeps_parts) {
          content.value[i] = TextPart(std::move(part));
        } else {
          absl::StrAppend(&text, i > 0 ? "\n" : "", part);
        }
      }
      if (keeps_parts && !content.value.empty()) return std::move(content.value);
    }
    if (!traits_.roles_needing_parts.contains(role)) return Json(std::move(text));
    RETURN_IF_ERROR(memory_.Keep(kJsonBytesPerPart));
    return Json::array({TextPart(std::move(text))});
  }

  absl::StatusOr<Json> ConvertCall(ChatField call) {
    RETURN_IF_ERROR(CheckFunction(call));
    ChatField given = call.Take("function");
    ASSIGN_OR_RETURN(Json arguments, ConvertArguments(given.Take("arguments")));
    Json function = ObjectWithRoom(2);
    AppendMember(function, "name", given.Take("name").value);
    AppendMember(function, "arguments", std::move(arguments));
    Json result = ObjectWithRoom(3);
    RETURN_IF_ERROR(MoveString(call, "id", result));
    AppendMember(result, "type", "function");
    AppendMember(result, "function", std::move(function));
    return result;
  }

  absl::StatusOr<Json> ConvertArguments(ChatField arguments) {
    if (arguments.value.is_string()) {
      const std::string text = std::move(arguments.text());
      if (absl::StripAsciiWhitespace(text).empty()) return Json::object();
      size_t value_bytes = 0;
      absl::StatusOr<Json> parsed = ParseClientJson(
          text, "its text", [&](size_t bytes) { return memory_.Borrow(value_bytes = bytes); });
      if (!parsed.ok()) return InField(arguments.path, parsed.status());
      RETURN_IF_ERROR(memory_.Keep(value_bytes));
      arguments.value = *std::move(parsed);
    }
    if (!arguments) return Json::object();
    RETURN_IF_ERROR(arguments.Expect(arguments.value.is_object(), "the text of an object"));
    return std::move(arguments.value);
  }

  static absl::Status MoveString(ChatField& from, const char* key, Json& to) {
    ChatField field = from.Take(key);
    if (!field) return absl::OkStatus();
    RETURN_IF_ERROR(field.ExpectString());
    AppendMember(to, key, std::move(field.value));
    return absl::OkStatus();
  }

  const TemplateTraits& traits_;
  MemoryAccount& memory_;
};

}  // namespace

absl::Status MemoryAccount::Keep(size_t bytes) {
  try {
    gauge_.Grow(bytes);
  } catch (const MemoryGauge::Refusal& refusal) {
    return refusal_ = refusal.status;
  }
  return absl::OkStatus();
}

absl::Status MemoryAccount::Borrow(size_t bytes) {
  RETURN_IF_ERROR(Keep(bytes));
  gauge_.Shrink(bytes);
  return absl::OkStatus();
}

absl::Status CheckFunction(const ChatField& holder) {
  RETURN_IF_ERROR(holder.ExpectObject());
  if (const auto type = holder.value.find("type");
      type != holder.value.end() && !type->is_null() && *type != "function") {
    return InvalidField(absl::StrCat(holder.path, ".type"),
                        " must be \"function\"; other kinds of tool are not supported");
  }
  const auto function = holder.value.find("function");
  if (function == holder.value.end() || !function->is_object()) {
    return InvalidField(absl::StrCat(holder.path, ".function"), " must be an object with a name");
  }
  const auto name = function->find("name");
  if (name == function->end() || !name->is_string() ||
      name->get_ref<const std::string&>().empty()) {
    return InvalidField(absl::StrCat(holder.path, ".function.name"),
                        " must be a string that is not empty");
  }
  return absl::OkStatus();
}

absl::Status ConvertMessages(ChatField& messages, const TemplateTraits& traits,
                             MemoryAccount& memory) {
  RETURN_IF_ERROR(messages.ExpectList());
  if (messages.value.empty()) return InvalidField(messages.path, " is empty; give a message");
  if (messages.value.size() > kMaxChatMessages) {
    return InvalidField(messages.path, " has ", messages.value.size(),
                        " entries; the most allowed is ", kMaxChatMessages);
  }
  MessageConverter converter(traits, memory);
  for (size_t i = 0; i < messages.value.size(); ++i) {
    ASSIGN_OR_RETURN(messages.value[i], converter.Convert(messages.TakeItem(i)));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
