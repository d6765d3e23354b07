#include "worker/api/served_model.h"

#include <algorithm>
#include <utility>

#include <absl/strings/escaping.h>

#include "worker/base/status.h"
#include "worker/text/utf8.h"

namespace lockstep {
namespace {

// A path may be any bytes, and names are sent as text.
std::string AsText(const std::string& name) {
  return ValidUtf8Size(name) == name.size() ? name : absl::CHexEscape(name);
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
  model.reply_format = {overrides.tool_format.value_or(ToolFormat::kNone),
                        overrides.reasoning_format.value_or(ReasoningFormat::kNone)};
  ASSIGN_OR_RETURN(model.generation, ReadGenerationConfig(folder));

  std::error_code ignored;
  if (!needs_tokenizer && !std::filesystem::exists(folder / "tokenizer.json", ignored)) {
    model.chat_template = absl::NotFoundError("the model has no tokenizer");
    return model;
  }
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(folder));
  model.chat_template = ChatTemplate::Load(folder);

  // Some chat models name the token that ends a turn nowhere else.
  ASSIGN_OR_RETURN(const std::string eos_token, ReadEosToken(folder));
  if (const std::optional<TokenId> id = model.tokenizer->Find(eos_token)) {
    std::vector<TokenId>& ids = model.generation.eos_token_ids;
    if (!std::ranges::binary_search(ids, *id)) ids.insert(std::ranges::lower_bound(ids, *id), *id);
  }
  return model;
}

}  // namespace lockstep
