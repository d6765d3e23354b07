#include "worker/text/chat_template.h"

#include <optional>
#include <utility>

#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/status.h"
#include "worker/text/jinja/template.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A file that is there but cannot be reached counts, so that reading it says why.
bool IsPresent(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

absl::StatusOr<Json> ReadOptionalObject(const fs::path& path) {
  if (!IsPresent(path)) return Json::object();
  return ReadJsonObject(path);
}

// Null if there is none, or if `object` is no object.
const Json& Member(const Json& object, const char* key) {
  static const Json* const kNull = new Json();
  const auto found = object.find(key);
  return found == object.end() ? *kNull : *found;
}

// A token is a string or an object with `content`; null says that the model has none.
void SetToken(const std::string& name, const Json& token, Json& tokens) {
  const Json& text = token.is_object() ? Member(token, "content") : token;
  if (text.is_string()) tokens[name] = text;
  if (token.is_null()) tokens.erase(name);
}

void SetTokens(const Json& file, Json& tokens) {
  for (const auto& [name, token] : file.items()) {
    if (name.ends_with("_token")) SetToken(name, token, tokens);
  }
  if (const Json& extras = Member(file, "extra_special_tokens"); extras.is_object()) {
    for (const auto& [name, token] : extras.items()) SetToken(name, token, tokens);
  }
}

// special_tokens_map.json has the last word only beside a config older than added_tokens_decoder.
absl::StatusOr<Json> ReadSpecialTokens(const fs::path& folder, const Json& config) {
  ASSIGN_OR_RETURN(const Json map, ReadOptionalObject(folder / "special_tokens_map.json"));
  const bool config_wins = config.contains("added_tokens_decoder");
  Json tokens = Json::object();
  SetTokens(config_wins ? map : config, tokens);
  SetTokens(config_wins ? config : map, tokens);
  return tokens;
}

// The two names that a request can select.
struct Templates {
  bool empty() const { return !standard && !tool_use; }

  std::optional<jinja::Template> standard;
  std::optional<jinja::Template> tool_use;
};

absl::Status Parse(absl::string_view source, absl::string_view origin,
                   std::optional<jinja::Template>& result) {
  absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  if (!parsed.ok()) return WithContext(origin, parsed.status());
  result = *std::move(parsed);
  return absl::OkStatus();
}

absl::Status ParseFileIfPresent(const fs::path& path, std::optional<jinja::Template>& result) {
  if (!IsPresent(path)) return absl::OkStatus();
  const absl::StatusOr<std::string> source = ReadTextFile(path);
  // Not kNotFound, as for a broken link: that would say that the model has no template.
  if (!source.ok()) return InvalidArgument(source.status().message());
  return Parse(*source, path.string(), result);
}

absl::Status ParseField(const Json& file, const fs::path& path, Templates& templates) {
  const Json& field = Member(file, "chat_template");
  const std::string origin = absl::StrCat("the chat_template of ", path.string());
  if (field.is_null()) return absl::OkStatus();
  if (field.is_string()) return Parse(field.get<std::string>(), origin, templates.standard);
  if (!field.is_array()) return InvalidArgument(origin, " must be a string or a list");
  for (const Json& entry : field) {
    const Json& name = Member(entry, "name");
    const Json& source = Member(entry, "template");
    if (!name.is_string() || !source.is_string()) {
      return InvalidArgument("each entry in ", origin, " needs a \"name\" and a \"template\"");
    }
    if (name != "default" && name != "tool_use") continue;
    RETURN_IF_ERROR(Parse(source.get<std::string>(),
                          absl::StrCat(origin, " named ", name.get<std::string>()),
                          name == "default" ? templates.standard : templates.tool_use));
  }
  return absl::OkStatus();
}

absl::StatusOr<Templates> ReadTemplates(const fs::path& folder, const Json& config) {
  Templates templates;
  const fs::path named = folder / "additional_chat_templates";
  RETURN_IF_ERROR(ParseFileIfPresent(folder / "chat_template.jinja", templates.standard));
  RETURN_IF_ERROR(ParseFileIfPresent(named / "default.jinja", templates.standard));
  RETURN_IF_ERROR(ParseFileIfPresent(named / "tool_use.jinja", templates.tool_use));
  if (templates.empty()) {
    RETURN_IF_ERROR(ParseField(config, folder / "tokenizer_config.json", templates));
  }
  if (templates.empty()) {
    ASSIGN_OR_RETURN(const Json processor, ReadOptionalObject(folder / "chat_template.json"));
    RETURN_IF_ERROR(ParseField(processor, folder / "chat_template.json", templates));
  }
  if (templates.empty()) {
    return absl::NotFoundError(absl::StrCat(
        folder.string(), " has no chat template; send plain text, or add a chat_template.jinja"));
  }
  return templates;
}

}  // namespace

struct ChatTemplate::Parts {
  Templates templates;
  Json defaults;  // The variables that a request need not give.
};

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}

ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(const fs::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalObject(folder / "tokenizer_config.json"));
  auto parts = std::make_unique<Parts>();
  ASSIGN_OR_RETURN(parts->templates, ReadTemplates(folder, config));
  ASSIGN_OR_RETURN(parts->defaults, ReadSpecialTokens(folder, config));
  parts->defaults["tools"] = nullptr;
  parts->defaults["documents"] = nullptr;
  parts->defaults["add_generation_prompt"] = false;
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::move(parts)));
}

absl::StatusOr<std::string> ChatTemplate::Render(const Json& variables, MemoryCheck check) const {
  const auto& [standard, tool_use] = parts_->templates;
  const auto& chosen = tool_use && !Member(variables, "tools").is_null() ? tool_use : standard;
  if (!chosen) return InvalidArgument("this model's only chat template is for requests with tools");
  absl::StatusOr<std::string> text =
      chosen->Render({&parts_->defaults, &variables}, {.check_memory = std::move(check)});
  if (!text.ok()) return WithContext("chat template", text.status());
  return text;
}

absl::StatusOr<std::string> ReadEosToken(const fs::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalObject(folder / "tokenizer_config.json"));
  ASSIGN_OR_RETURN(const Json tokens, ReadSpecialTokens(folder, config));
  return tokens.value("eos_token", "");
}

}  // namespace lockstep
