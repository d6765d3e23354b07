// The first half of the request path that all front ends share: from what a client asked for to
// what the engine runs. The second half is the Transcriber.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/api/prompt.h"
#include "worker/api/served_model.h"
#include "worker/api/transcriber.h"
#include "worker/scheduler/request.h"

namespace lockstep {

inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;
inline constexpr size_t kMaxStopTokenIds = 1024;

// As SamplingParams in generate.proto describes them. What is unset takes the model's default.
struct GenerationOptions {
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::vector<LogitBias> logit_bias;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  bool skip_special_tokens = true;
};

struct Generation {
  // The engine keeps a request's tokens in a vector that doubles as it grows.
  static constexpr int64_t kBytesPerToken = 2 * sizeof(TokenId);

  Request request;          // Valid, for Engine::Submit.
  Transcriber transcriber;  // For the updates that follow.
  int64_t held_bytes;       // By the two, here or in the engine, before the first token of output.
};

// Tokenizes, so it belongs on a WorkPool. `model` must outlive the result.
absl::StatusOr<Generation> PrepareGeneration(const ServedModel& model, const RequestLimits& limits,
                                             Prompt prompt, GenerationOptions options,
                                             const MemoryCheck& check = {});

// The memory of an update on its way from the engine to a front end.
int64_t UpdateBytes(const RequestUpdate& update);

}  // namespace lockstep
