// A request as the engine sees it: token ids in, token ids out.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "kernels/sampling.h"
#include "kernels/types.h"

namespace lockstep {

using RequestId = uint64_t;

struct Request {
  std::vector<TokenId> prompt;
  std::optional<int> max_tokens;  // Unset: the rest of the context. 0 only scores the prompt.
  int min_tokens = 0;             // No stop token is sampled before this many others.
  SamplingParams sampling;
  std::vector<LogitBias> logit_bias;
  std::vector<TokenId> stop_token_ids;  // With the model's EOS ids, unless those are ignored.
  int num_top_logprobs = 0;             // Alternatives to report beside each output token.
  std::optional<int> num_prompt_top_logprobs;  // If set, the prompt is scored too.
};

struct RequestLimits {
  int vocab_size;
  int max_model_len;  // Prompt and output together.
};

// What a protocol calls the fields that protocols do not agree on.
struct FieldNames {
  absl::string_view prompt = "prompt";
  absl::string_view max_tokens = "max_tokens";
  absl::string_view logprobs = "logprobs";
};

// An InvalidField, unless every rank can safely run `request`.
absl::Status ValidateRequest(const Request& request, const RequestLimits& limits,
                             const FieldNames& names = {});

struct ScoredToken {
  TokenId token;
  float logprob;
  std::vector<TokenLogprob> top;  // The likeliest first.
};

enum class FinishReason : uint8_t {
  kStopToken,  // It is the last token reported.
  kLength,
  kError,
};

// What one step added to a request. Exactly one update has a finish reason, and it is the last.
struct RequestUpdate {
  RequestId id = 0;
  std::vector<ScoredToken> prompt;  // The next scored tokens; the prompt's first has no score.
  std::vector<ScoredToken> output;
  int num_cached_tokens = 0;  // Of the prompt, from the prefix cache. An error may leave it 0.
  std::optional<FinishReason> finish;
  absl::Status error;  // With kError.

  // The engine adds these, since the scheduler has no clock.
  std::optional<absl::Time> began;  // When the request first left the queue.
  absl::Time time;
};

}  // namespace lockstep
