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
};

// generation_config.json itself may be absent.
absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder);

}  // namespace lockstep
