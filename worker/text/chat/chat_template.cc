#include "worker/text/chat/chat_template.h"

#include <optional>
#include <utility>

#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/base/status.h"
#include "worker/text/jinja/template.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Json> ReadOptionalObject(const fs::path& path) {
  if (!IsPresent(path)) return Json::object();
  return ReadJsonObject(path);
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

struct Variant {
  jinja::Template parsed;
  std::string source;
  std::string origin;  // For errors.
  TemplateTraits traits;
};

// The two names that a request can select.
struct Templates {
  bool empty() const { return !standard && !tool_use; }

  const std::optional<Variant>& For(bool with_tools) const {
    return with_tools && tool_use ? tool_use : standard;
  }

  std::optional<Variant> standard;
  std::optional<Variant> tool_use;
};

absl::Status Parse(absl::string_view source, absl::string_view origin,
                   std::optional<Variant>& result) {
  absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  if (!parsed.ok()) return WithContext(origin, parsed.status());
  result = Variant{*std::move(parsed), std::string(source), std::string(origin)};
  return absl::OkStatus();
}

absl::Status ParseFileIfPresent(const fs::path& path, std::optional<Variant>& result) {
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
    return absl::NotFoundError(
        "the model has no chat template, and none was given with --chat-template");
  }
  return templates;
}

absl::Status SetVariables(absl::string_view text, Json& defaults) {
  constexpr absl::string_view kOrigin = "--default-chat-template-kwargs";
  ASSIGN_OR_RETURN(const Json variables, ParseJson(text, kOrigin));
  if (!variables.is_object()) return InvalidArgument(kOrigin, " must be a JSON object");
  for (const char* name : {"messages", "tools"}) {
    if (variables.contains(name)) {
      return InvalidArgument(kOrigin, " cannot set ", name, ", which each request gives");
    }
  }
  defaults.update(variables);
  return absl::OkStatus();
}

absl::Status Examine(Variant& variant, const Json& defaults, bool needs_tools) {
  const auto render = [&](absl::string_view text) {
    const Json variables = ParseJson(text, "a trial chat").value();
    return variant.parsed.Render({&defaults, &variables});
  };
  absl::StatusOr<TemplateTraits> traits = FindTraits(variant.source, render, needs_tools);
  if (!traits.ok()) return WithContext(variant.origin, traits.status());
  variant.traits = *std::move(traits);
  return absl::OkStatus();
}

}  // namespace

struct ChatTemplate::Parts {
  Templates templates;
  Json defaults;  // The variables that a request need not give.
};

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}

ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(const fs::path& folder,
                                                                 const Overrides& overrides) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalObject(folder / "tokenizer_config.json"));
  auto parts = std::make_unique<Parts>();
  auto& [standard, tool_use] = parts->templates;
  if (overrides.source.empty()) {
    ASSIGN_OR_RETURN(parts->templates, ReadTemplates(folder, config));
  } else {
    RETURN_IF_ERROR(Parse(overrides.source, "--chat-template", standard));
  }
  ASSIGN_OR_RETURN(parts->defaults, ReadSpecialTokens(folder, config));
  parts->defaults["tools"] = nullptr;
  parts->defaults["documents"] = nullptr;
  parts->defaults["add_generation_prompt"] = false;
  if (!overrides.variables.empty()) {
    RETURN_IF_ERROR(SetVariables(overrides.variables, parts->defaults));
  }
  if (standard) RETURN_IF_ERROR(Examine(*standard, parts->defaults, /*needs_tools=*/false));
  if (tool_use) RETURN_IF_ERROR(Examine(*tool_use, parts->defaults, /*needs_tools=*/true));
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::move(parts)));
}

ReplyFormat ChatTemplate::reply_format() const { return traits(/*with_tools=*/true).reply_format; }

const TemplateTraits& ChatTemplate::traits(bool with_tools) const {
  static const TemplateTraits* const kNone = new TemplateTraits();
  const std::optional<Variant>& chosen = parts_->templates.For(with_tools);
  return chosen ? chosen->traits : *kNone;
}

absl::StatusOr<std::string> ChatTemplate::Render(const Json& variables, MemoryCheck check) const {
  const std::optional<Variant>& chosen =
      parts_->templates.For(!Member(variables, "tools").is_null());
  if (!chosen) return InvalidArgument("this model's only chat template is for requests with tools");
  absl::StatusOr<std::string> text =
      chosen->parsed.Render({&parts_->defaults, &variables}, {.check_memory = std::move(check)});
  if (!text.ok()) return WithContext("chat template", text.status());
  return text;
}

absl::StatusOr<std::string> ReadEosToken(const fs::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalObject(folder / "tokenizer_config.json"));
  ASSIGN_OR_RETURN(const Json tokens, ReadSpecialTokens(folder, config));
  return tokens.value("eos_token", "");
}

}  // namespace lockstep
