#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/types.h"

namespace lockstep {

// How a model's authors want it sampled: the keys present in generation_config.json.
struct GenerationConfig {
  // With config.json's, or the family's usual one if neither file names any. Sorted and distinct.
  std::vector<TokenId> eos_token_ids;
  // An explicit `"do_sample": false` makes this 0, but only if the file gives no temperature.
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 keeps all.
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> max_new_tokens;
  bool limits_new_tokens = false;  // `max_new_tokens` also cuts short a request that asks for more.
};

// generation_config.json itself may be absent.
absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder);

// Replaces those of `config`'s defaults that `json`, an object like that file's, has a value for.
// `source` names it in errors.
absl::Status OverrideSampling(GenerationConfig& config, absl::string_view json,
                              absl::string_view source);

}  // namespace lockstep
