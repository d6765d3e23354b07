#include "worker/checkpoint/generation_config.h"

#include <limits>
#include <set>

#include "worker/base/file.h"
#include "worker/base/status.h"
#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/family.h"

namespace lockstep {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

void AddEosTokens(const ConfigReader& config, std::set<TokenId>& tokens) {
  for (const TokenId token : config.Ints("eos_token_id", 0, kMaxInt)) tokens.insert(token);
}

GenerationConfig ReadSampling(const ConfigReader& file) {
  GenerationConfig config{
      .temperature = file.Number("temperature", 0, 1e6),
      .top_k = file.Int("top_k", -1, kMaxInt),
      .top_p = file.Number("top_p", 1e-9, 1),
      .min_p = file.Number("min_p", 0, 1),
      .repetition_penalty = file.Number("repetition_penalty", 1e-6, 1e6),
      .max_new_tokens = file.Int("max_new_tokens", 1, kMaxInt),
  };
  if (config.top_k == -1) config.top_k = 0;
  if (file.Bool("do_sample") == false && !config.temperature) config.temperature = 0;
  return config;
}

}  // namespace

absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder) {
  GenerationConfig config;
  std::set<TokenId> eos_tokens;
  if (const std::filesystem::path path = folder / "generation_config.json"; IsPresent(path)) {
    ASSIGN_OR_RETURN(const ConfigReader file, ConfigReader::Open(path));
    config = ReadSampling(file);
    AddEosTokens(file, eos_tokens);
    RETURN_IF_ERROR(file.status());
  }

  ASSIGN_OR_RETURN(const ConfigReader model, ConfigReader::Open(folder / "config.json"));
  AddEosTokens(model, eos_tokens);
  if (const Family* family = FindFamily(model.String("model_type").value_or(""))) {
    if (!family->text_section.empty())
      AddEosTokens(model.Section(family->text_section), eos_tokens);
    // Only as a last resort: Llama's default is an ordinary character in Llama 3's vocabulary.
    if (eos_tokens.empty()) AddEosTokens(family->TextConfig(model), eos_tokens);
  }
  RETURN_IF_ERROR(model.status());
  config.eos_token_ids.assign(eos_tokens.begin(), eos_tokens.end());
  return config;
}

absl::Status OverrideSampling(GenerationConfig& config, absl::string_view json,
                              absl::string_view source) {
  ASSIGN_OR_RETURN(const ConfigReader reader, ConfigReader::Parse(json, source));
  const GenerationConfig given = ReadSampling(reader);
  RETURN_IF_ERROR(reader.status());
  if (given.temperature) config.temperature = given.temperature;
  if (given.top_k) config.top_k = given.top_k;
  if (given.top_p) config.top_p = given.top_p;
  if (given.min_p) config.min_p = given.min_p;
  if (given.repetition_penalty) config.repetition_penalty = given.repetition_penalty;
  if (given.max_new_tokens) {
    config.max_new_tokens = given.max_new_tokens;
    config.limits_new_tokens = true;  // As in vLLM.
  }
  return absl::OkStatus();
}

}  // namespace lockstep
