#include "worker/text/chat/conversation.h"

#include <optional>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <nlohmann/json.hpp>

#include "worker/base/invalid_field.h"
#include "worker/base/status.h"
#include "worker/text/chat/chat_field.h"
#include "worker/text/chat/messages.h"
#include "worker/text/jinja/template.h"

namespace lockstep {
namespace {

// Appended to the last message, to find where its text ends in the prompt. A template that trims
// the message takes the space off.
constexpr absl::string_view kContinueTag = "CONTINUE_FINAL_MESSAGE_TAG ";

// Templates print tools as JSON, so their keys stay as they came.
absl::Status CheckTools(ChatField& tools) {
  RETURN_IF_ERROR(tools.ExpectList());
  for (size_t i = 0; i < tools.value.size(); ++i) {
    ChatField tool = tools.TakeItem(i);
    RETURN_IF_ERROR(CheckFunction(tool));
    const Json& function = tool.value["function"];
    const auto has_wrong = [&](const char* key, Json::value_t type) {
      const auto found = function.find(key);
      return found != function.end() && !found->is_null() && found->type() != type;
    };
    if (has_wrong("description", Json::value_t::string)) {
      return InvalidField(absl::StrCat(tool.path, ".function.description"), " must be a string");
    }
    if (has_wrong("parameters", Json::value_t::object)) {
      return InvalidField(absl::StrCat(tool.path, ".function.parameters"),
                          " must be an object, the JSON Schema of the arguments");
    }
    tool.value["type"] = "function";
    tools.value[i] = std::move(tool.value);
  }
  return absl::OkStatus();
}

absl::Status CheckDocuments(const ChatField& documents) {
  RETURN_IF_ERROR(documents.ExpectList());
  for (size_t i = 0; i < documents.value.size(); ++i) {
    if (documents.value[i].is_object()) continue;
    return InvalidField(absl::StrCat(documents.path, "[", i, "]"), " must be an object");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<bool>> AsFlag(const ChatField& field) {
  if (!field) return std::nullopt;
  RETURN_IF_ERROR(field.Expect(field.value.is_boolean(), "true or false"));
  return field.value.get<bool>();
}

// Of a converted message.
std::string& LastText(Json& message) {
  Json& content = message["content"];
  return (content.is_array() ? content.back()["text"] : content).get_ref<std::string&>();
}

absl::Status CutAtContinueTag(std::string& prompt) {
  const size_t end = prompt.rfind(std::string(absl::StripTrailingAsciiWhitespace(kContinueTag)));
  if (end == std::string::npos) {
    return InvalidField("continue_final_message",
                        " cannot be used: the chat template does not show the last message");
  }
  const bool was_trimmed = !absl::StartsWith(absl::string_view(prompt).substr(end), kContinueTag);
  prompt.resize(was_trimmed ? jinja::TrimEnd({prompt.data(), end}).size() : end);
  return absl::OkStatus();
}

absl::StatusOr<std::string> Render(const ChatTemplate& chat_template, ChatField& request,
                                   MemoryAccount& memory) {
  ChatField kwargs = request.Take("chat_template_kwargs");
  if (!kwargs) kwargs.value = Json::object();
  RETURN_IF_ERROR(kwargs.ExpectObject());
  for (const char* key : {"messages", "tools"}) {
    if (const ChatField field = kwargs.Take(key)) {
      return InvalidField(field.path, " is not allowed; give ", key, " in the request itself");
    }
  }
  const auto take_option = [&](const char* key) {  // As in vLLM, the kwargs have the last word.
    ChatField own = request.Take(key);
    ChatField inner = kwargs.Take(key);
    return inner ? std::move(inner) : std::move(own);
  };
  ASSIGN_OR_RETURN(const auto adds_prompt, AsFlag(take_option("add_generation_prompt")));
  ASSIGN_OR_RETURN(const auto continue_flag, AsFlag(take_option("continue_final_message")));
  const bool continues = continue_flag.value_or(false);
  if (continues && adds_prompt.value_or(false)) {
    return InvalidField("continue_final_message",
                        " and add_generation_prompt cannot both be true; leave one out");
  }
  ChatField effort = take_option("reasoning_effort");
  if (effort)
    RETURN_IF_ERROR(effort.Expect(effort.value.is_primitive(), "a string such as \"low\""));
  ChatField documents = take_option("documents");
  if (documents) RETURN_IF_ERROR(CheckDocuments(documents));
  ChatField tools = request.Take("tools");
  if (tools) RETURN_IF_ERROR(CheckTools(tools));
  if (tools.value.empty()) tools.value = nullptr;  // Else templates would announce a list of none.

  ChatField messages = request.Take("messages");
  RETURN_IF_ERROR(
      ConvertMessages(messages, chat_template.traits(static_cast<bool>(tools)), memory));
  if (continues) absl::StrAppend(&LastText(messages.value.back()), kContinueTag);

  Json variables = ObjectWithRoom(kwargs.value.size() + 5);
  const auto set = [&](const std::string& name, Json& value) {
    if (!value.is_null()) AppendMember(variables, name, std::move(value));
  };
  for (auto& [name, value] : kwargs.value.get_ref<Json::object_t&>()) set(name, value);
  set("reasoning_effort", effort.value);
  set("documents", documents.value);
  set("tools", tools.value);
  set("messages", messages.value);
  AppendMember(variables, "add_generation_prompt", adds_prompt.value_or(!continues));

  // A template counts its values' sizes, not their spare capacity or the allocator's headers.
  absl::StatusOr<std::string> prompt =
      chat_template.Render(variables, [&](size_t bytes) { return memory.Borrow(2 * bytes); });
  if (!prompt.ok()) return InField("messages", prompt.status());
  if (continues) RETURN_IF_ERROR(CutAtContinueTag(*prompt));
  return prompt;
}

}  // namespace

absl::StatusOr<std::string> RenderConversation(const ChatTemplate& chat_template, Json& request,
                                               const MemoryCheck& check) {
  MemoryAccount memory(check);
  ChatField root{std::move(request), ""};
  absl::StatusOr<std::string> prompt = Render(chat_template, root, memory);
  request = std::move(root.value);
  if (!memory.refusal().ok()) return WithContext("messages", memory.refusal());
  return prompt;
}

bool ContinuesFinalMessage(const Json& request) {
  for (const char* path :
       {"/chat_template_kwargs/continue_final_message", "/continue_final_message"}) {
    const Json::json_pointer flag(path);
    if (request.contains(flag) && !request[flag].is_null()) return request[flag] == true;
  }
  return false;
}

}  // namespace lockstep
