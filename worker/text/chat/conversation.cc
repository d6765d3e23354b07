#include "worker/text/chat/conversation.h"

#include <optional>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <nlohmann/json.hpp>

#include "worker/base/invalid_field.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/text/jinja/template.h"

namespace lockstep {
namespace {

// Appended to the last message, to find where its text ends in the prompt. A template that trims
// the message takes the space off.
constexpr absl::string_view kContinueTag = "CONTINUE_FINAL_MESSAGE_TAG ";

constexpr size_t kJsonBytesPerPart = 288;  // Apart from its text, which is moved there.

// A value of the request, moved out of it, and its path for errors. Absent is null.
struct Field {
  explicit operator bool() const { return !value.is_null(); }

  Field Take(absl::string_view key) {
    const auto found = value.find(std::string(key));
    return {found == value.end() ? Json() : std::exchange(*found, nullptr),
            absl::StrCat(path, path.empty() ? "" : ".", key)};
  }

  Field TakeItem(size_t index) {
    return {std::move(value[index]), absl::StrCat(path, "[", index, "]")};
  }

  absl::Status Expect(bool holds, absl::string_view what) const {
    if (holds) return absl::OkStatus();
    if (value.is_null()) return InvalidField(path, " is missing; give ", what);
    return InvalidField(path, " must be ", what, ", not a JSON ", value.type_name());
  }

  absl::Status ExpectString() const { return Expect(value.is_string(), "a string"); }
  absl::Status ExpectObject() const { return Expect(value.is_object(), "an object"); }
  absl::Status ExpectList() const { return Expect(value.is_array(), "a list"); }

  std::string& text() { return value.get_ref<std::string&>(); }

  Json value;
  std::string path;
};

// Takes the same time however many keys there are, so `key` must be new. The room is reserved
// beforehand because an object that grows copies all that it holds.
void Append(Json& object, const std::string& key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(key, std::move(value));
}

Json ObjectWithRoom(size_t num_keys) {
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(num_keys);
  return object;
}

Json TextPart(std::string text) {
  Json part = ObjectWithRoom(2);
  Append(part, "type", "text");
  Append(part, "text", std::move(text));
  return part;
}

absl::StatusOr<std::string> TextOfPart(Field part) {
  if (part.value.is_string()) return std::move(part.text());
  RETURN_IF_ERROR(part.ExpectObject());
  Field type = part.Take("type");
  RETURN_IF_ERROR(type.ExpectString());
  const std::string& kind = type.text();
  if (kind != "text" && kind != "input_text" && kind != "output_text" && kind != "refusal") {
    return InvalidField(type.path, " is ", Quoted(kind),
                        ", but images, audio and files are not supported; send \"text\" only");
  }
  Field text = part.Take(kind == "refusal" ? "refusal" : "text");
  RETURN_IF_ERROR(text.ExpectString());
  return std::move(text.text());
}

// What a tool and a call have in common.
absl::Status CheckFunction(const Field& holder) {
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

// Templates print tools as JSON, so their keys stay as they came.
absl::Status CheckTools(Field& tools) {
  RETURN_IF_ERROR(tools.ExpectList());
  for (size_t i = 0; i < tools.value.size(); ++i) {
    Field tool = tools.TakeItem(i);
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

absl::Status CheckDocuments(const Field& documents) {
  RETURN_IF_ERROR(documents.ExpectList());
  for (size_t i = 0; i < documents.value.size(); ++i) {
    if (documents.value[i].is_object()) continue;
    return InvalidField(absl::StrCat(documents.path, "[", i, "]"), " must be an object");
  }
  return absl::OkStatus();
}

// Adds up what the work holds, and keeps the check's refusal apart from the request's faults.
class MemoryAccount {
 public:
  explicit MemoryAccount(const MemoryCheck& check) : check_(check) {}

  absl::Status Borrow(size_t bytes) {
    if (!check_ || kept_bytes_ + bytes <= peak_bytes_) return absl::OkStatus();
    peak_bytes_ = kept_bytes_ + bytes;
    return refusal_ = check_(peak_bytes_);
  }

  absl::Status Keep(size_t bytes) {
    kept_bytes_ += bytes;
    return Borrow(0);
  }

  const absl::Status& refusal() const { return refusal_; }

 private:
  const MemoryCheck& check_;
  size_t kept_bytes_ = 0;
  size_t peak_bytes_ = 0;
  absl::Status refusal_;
};

class MessageConverter {
 public:
  MessageConverter(const TemplateTraits& traits, MemoryAccount& memory)
      : traits_(traits), memory_(memory) {}

  absl::Status ConvertAll(Field& messages) {
    RETURN_IF_ERROR(messages.ExpectList());
    if (messages.value.empty()) return InvalidField(messages.path, " is empty; give a message");
    if (messages.value.size() > kMaxChatMessages) {
      return InvalidField(messages.path, " has ", messages.value.size(),
                          " entries; the most allowed is ", kMaxChatMessages);
    }
    for (size_t i = 0; i < messages.value.size(); ++i) {
      ASSIGN_OR_RETURN(messages.value[i], Convert(messages.TakeItem(i)));
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Json> Convert(Field message) {
    RETURN_IF_ERROR(message.ExpectObject());
    Field role = message.Take("role");
    RETURN_IF_ERROR(role.ExpectString());
    if (role.text().empty()) return InvalidField(role.path, " is empty; give one such as \"user\"");
    if (role.text() == "developer" && !traits_.knows_developer_role) role.value = "system";
    if (const Field audio = message.Take("audio")) {
      return InvalidField(audio.path, " is not supported; send text only");
    }
    if (const Field call = message.Take("function_call")) {
      return InvalidField(call.path, " is not supported; send tool_calls");
    }
    Field content = message.Take("content");
    if (Field refusal = message.Take("refusal"); refusal && !content) content = std::move(refusal);
    Field reasoning = message.Take("reasoning_content");
    for (const char* other_name : {"thinking", "reasoning"}) {
      if (!reasoning) reasoning = message.Take(other_name);
    }

    Json result = ObjectWithRoom(message.value.size() + (reasoning ? 3 : 0) + (content ? 0 : 1));
    ASSIGN_OR_RETURN(Json converted, ConvertContent(std::move(content), role.text()));
    Append(result, "role", std::move(role.value));
    Append(result, "content", std::move(converted));
    if (Field calls = message.Take("tool_calls")) {
      RETURN_IF_ERROR(calls.ExpectList());
      for (size_t i = 0; i < calls.value.size(); ++i) {
        ASSIGN_OR_RETURN(calls.value[i], ConvertCall(calls.TakeItem(i)));
      }
      // Templates take the key itself to mean that there are calls.
      if (!calls.value.empty()) Append(result, "tool_calls", std::move(calls.value));
    }
    for (const char* key : {"tool_call_id", "name"}) {
      RETURN_IF_ERROR(MoveString(message, key, result));
    }
    if (reasoning) {
      RETURN_IF_ERROR(reasoning.ExpectString());
      RETURN_IF_ERROR(memory_.Keep(3 * reasoning.text().size()));
      for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {  // Each has readers.
        Append(result, key, reasoning.value);
      }
    }
    return result;
  }

  absl::StatusOr<Json> ConvertContent(Field content, const std::string& role) {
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

  absl::StatusOr<Json> ConvertCall(Field call) {
    RETURN_IF_ERROR(CheckFunction(call));
    Field given = call.Take("function");
    ASSIGN_OR_RETURN(Json arguments, ConvertArguments(given.Take("arguments")));
    Json function = ObjectWithRoom(2);
    Append(function, "name", given.Take("name").value);
    Append(function, "arguments", std::move(arguments));
    Json result = ObjectWithRoom(3);
    RETURN_IF_ERROR(MoveString(call, "id", result));
    Append(result, "type", "function");
    Append(result, "function", std::move(function));
    return result;
  }

  absl::StatusOr<Json> ConvertArguments(Field arguments) {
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

  static absl::Status MoveString(Field& from, const char* key, Json& to) {
    Field field = from.Take(key);
    if (!field) return absl::OkStatus();
    RETURN_IF_ERROR(field.ExpectString());
    Append(to, key, std::move(field.value));
    return absl::OkStatus();
  }

  const TemplateTraits& traits_;
  MemoryAccount& memory_;
};

absl::StatusOr<std::optional<bool>> AsFlag(const Field& field) {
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

absl::StatusOr<std::string> Render(const ChatTemplate& chat_template, Field& request,
                                   MemoryAccount& memory) {
  Field kwargs = request.Take("chat_template_kwargs");
  if (!kwargs) kwargs.value = Json::object();
  RETURN_IF_ERROR(kwargs.ExpectObject());
  for (const char* key : {"messages", "tools"}) {
    if (const Field field = kwargs.Take(key)) {
      return InvalidField(field.path, " is not allowed; give ", key, " in the request itself");
    }
  }
  const auto take_option = [&](const char* key) {  // As in vLLM, the kwargs have the last word.
    Field own = request.Take(key);
    Field inner = kwargs.Take(key);
    return inner ? std::move(inner) : std::move(own);
  };
  ASSIGN_OR_RETURN(const auto adds_prompt, AsFlag(take_option("add_generation_prompt")));
  ASSIGN_OR_RETURN(const auto continue_flag, AsFlag(take_option("continue_final_message")));
  const bool continues = continue_flag.value_or(false);
  if (continues && adds_prompt.value_or(false)) {
    return InvalidField("continue_final_message",
                        " and add_generation_prompt cannot both be true; leave one out");
  }
  Field effort = take_option("reasoning_effort");
  if (effort)
    RETURN_IF_ERROR(effort.Expect(effort.value.is_primitive(), "a string such as \"low\""));
  Field documents = take_option("documents");
  if (documents) RETURN_IF_ERROR(CheckDocuments(documents));
  Field tools = request.Take("tools");
  if (tools) RETURN_IF_ERROR(CheckTools(tools));
  if (tools.value.empty()) tools.value = nullptr;  // Else templates would announce a list of none.

  Field messages = request.Take("messages");
  MessageConverter converter(chat_template.traits(static_cast<bool>(tools)), memory);
  RETURN_IF_ERROR(converter.ConvertAll(messages));
  if (continues) absl::StrAppend(&LastText(messages.value.back()), kContinueTag);

  Json variables = ObjectWithRoom(kwargs.value.size() + 5);
  const auto set = [&](const std::string& name, Json& value) {
    if (!value.is_null()) Append(variables, name, std::move(value));
  };
  for (auto& [name, value] : kwargs.value.get_ref<Json::object_t&>()) set(name, value);
  set("reasoning_effort", effort.value);
  set("documents", documents.value);
  set("tools", tools.value);
  set("messages", messages.value);
  Append(variables, "add_generation_prompt", adds_prompt.value_or(!continues));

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
  Field root{std::move(request), ""};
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
