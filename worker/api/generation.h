// The first half of the request path that all front ends share: from what a client asked for to
// what the engine runs. The second half is the Transcriber.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/api/options.h"
#include "worker/api/prompt.h"
#include "worker/api/served_model.h"
#include "worker/api/transcriber.h"
#include "worker/scheduler/request.h"

namespace lockstep {

inline constexpr size_t kMaxStopStringBytes = 1024;
inline constexpr size_t kMaxStopTokenIds = 1024;
inline constexpr int kMaxChoices = 2048;  // Of one request: its prompts, times n.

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

  // What only HTTP can ask for.
  int num_choices = 1;  // Each has the seed after the one before.
  int min_tokens = 0;
  std::optional<int> default_max_tokens;  // In place of the model's.
  std::optional<int> kept_prompt_tokens;  // An added BOS, and the end. -1 is as many as fit.
  bool include_stop_string = false;
  bool include_stop_token = false;  // Unless it is special, and those are skipped.
  std::vector<TokenId> kept_special_tokens;
  FieldNames names;
};

struct Generation {
  // The engine keeps a request's tokens in a vector that doubles as it grows.
  static constexpr int64_t kBytesPerToken = 2 * sizeof(TokenId);

  Request request;          // Valid, for Engine::Submit.
  Transcriber transcriber;  // For the updates that follow.
  int64_t held_bytes;       // By the two, here or in the engine, before the first token of output.
};

// Holds requests to the server's limits, and fills in its defaults. Any thread may call it.
class Intake {
 public:
  // `model` must outlive this, and the generations.
  Intake(const ServedModel& model, const RequestLimits& limits, const RequestPolicy& policy)
      : model_(model), limits_(limits), policy_(policy) {}

  const ServedModel& model() const { return model_; }
  const RequestLimits& limits() const { return limits_; }
  const RequestPolicy& policy() const { return policy_; }

  // One for each choice. Tokenizes, so it belongs on a WorkPool.
  absl::StatusOr<std::vector<Generation>> Prepare(Prompt prompt, const GenerationOptions& options,
                                                  const MemoryCheck& check = {}) const;

 private:
  absl::Status CheckOptions(const GenerationOptions& options) const;
  absl::StatusOr<std::vector<TokenId>> Encode(Prompt prompt, const GenerationOptions& options,
                                              const MemoryCheck& check) const;
  uint64_t DrawSeed() const;

  const ServedModel& model_;
  const RequestLimits limits_;
  const RequestPolicy policy_;
  mutable std::atomic<uint64_t> num_seeds_drawn_ = 0;
};

// The memory of an update on its way from the engine to a front end.
int64_t UpdateBytes(const RequestUpdate& update);

}  // namespace lockstep
