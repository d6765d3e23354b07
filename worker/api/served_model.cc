#include "worker/api/served_model.h"

#include <algorithm>
#include <utility>

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <glog/logging.h>

#include "worker/base/file.h"
#include "worker/base/status.h"
#include "worker/base/utf8.h"

namespace lockstep {
namespace {

// A path may be any bytes, and names are sent as text.
std::string AsText(const std::string& name) { return IsUtf8(name) ? name : absl::CHexEscape(name); }

absl::StatusOr<GenerationConfig> ChooseGenerationConfig(const std::filesystem::path& folder,
                                                        const ModelOverrides& overrides) {
  ASSIGN_OR_RETURN(GenerationConfig config, ReadGenerationConfig(folder));
  const std::string& choice = overrides.generation_config;
  // The tokens that end an answer are the model's in any case.
  if (choice != "auto") config = {.eos_token_ids = config.eos_token_ids};
  if (choice != "auto" && choice != "vllm") {
    const std::filesystem::path file = std::filesystem::path(choice) / "generation_config.json";
    const absl::StatusOr<std::string> text = ReadTextFile(file);
    if (!text.ok()) {
      return InvalidArgument("--generation-config: ", text.status().message(),
                             "; give auto, vllm or a folder with that file");
    }
    RETURN_IF_ERROR(OverrideSampling(config, *text, file.string()));
  }
  if (const std::string& json = overrides.sampling_defaults; !json.empty()) {
    RETURN_IF_ERROR(OverrideSampling(config, json, "--override-generation-config"));
  }
  return config;
}

absl::StatusOr<std::string> TemplateText(const std::string& file_or_text) {
  if (file_or_text.empty() || absl::StrContains(file_or_text, "{{") ||
      absl::StrContains(file_or_text, "{%")) {
    return file_or_text;
  }
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(file_or_text));
  if (absl::StrContains(text, "messages")) return text;
  return InvalidArgument(file_or_text,
                         " never mentions `messages`; name a Jinja template in UTF-8");
}

// A template of the model's that is of no use only rules out chat. One of the user's is an error.
absl::Status LoadChatTemplate(const std::filesystem::path& folder, const ModelOverrides& overrides,
                              ServedModel& model) {
  const absl::StatusOr<std::string> text = TemplateText(overrides.chat_template);
  if (!text.ok()) return InvalidArgument("--chat-template: ", text.status().message());
  model.chat_template =
      ChatTemplate::Load(folder, {.source = *text, .variables = overrides.template_kwargs});
  if (!model.chat_template.ok()) {
    return text->empty() ? absl::OkStatus()
                         : InvalidArgument(model.chat_template.status().message());
  }
  const ReplyFormat found = (*model.chat_template)->reply_format();
  model.reply_format = {overrides.tool_format.value_or(found.tools),
                        overrides.reasoning_format.value_or(found.reasoning)};
  return absl::OkStatus();
}

const char* ParserName(ToolFormat format) {
  switch (format) {
    case ToolFormat::kHermes:
      return "hermes";
    case ToolFormat::kLlama3Json:
      return "llama3_json";
    case ToolFormat::kMistral:
      return "mistral";
    case ToolFormat::kNone:
      break;
  }
  return "none";
}

}  // namespace

absl::StatusOr<ServedModel> ServedModel::Load(const std::filesystem::path& folder,
                                              const std::string& source,
                                              const ModelOverrides& overrides,
                                              bool needs_tokenizer) {
  ServedModel model;
  model.source = AsText(source);
  for (const std::string& name : overrides.names) model.names.push_back(AsText(name));
  if (model.names.empty()) model.names = {model.source};
  model.name = model.names.front();
  ASSIGN_OR_RETURN(model.generation, ChooseGenerationConfig(folder, overrides));

  const std::filesystem::path& text_folder =
      overrides.tokenizer_folder.empty() ? folder : overrides.tokenizer_folder;
  if (!needs_tokenizer && !Tokenizer::Exists(text_folder)) {
    model.chat_template = absl::NotFoundError("the model has no tokenizer");
    return model;
  }
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(text_folder));
  RETURN_IF_ERROR(LoadChatTemplate(text_folder, overrides, model));

  // Some chat models name the token that ends a turn nowhere else.
  ASSIGN_OR_RETURN(const std::string eos_token, ReadEosToken(text_folder));
  if (const std::optional<TokenId> id = model.tokenizer->Find(eos_token)) {
    std::vector<TokenId>& ids = model.generation.eos_token_ids;
    if (!std::ranges::binary_search(ids, *id)) ids.insert(std::ranges::lower_bound(ids, *id), *id);
  }
  return model;
}

void ServedModel::LogChatSupport() const {
  if (chat_template.ok()) {
    LOG(INFO) << "chat: tool-call parser " << ParserName(reply_format.tools)
              << ", reasoning parser "
              << (reply_format.reasoning == ReasoningFormat::kThink ? "<think>" : "none");
  } else if (absl::IsNotFound(chat_template.status())) {
    LOG(INFO) << "chat is unavailable: " << chat_template.status().message();
  } else {
    LOG(WARNING) << "chat is unavailable: " << chat_template.status().message()
                 << "; --chat-template gives another template";
  }
}

}  // namespace lockstep
