#include "worker/scheduler/request.h"

#include <cmath>
#include <limits>
#include <span>

#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kSmallest = std::numeric_limits<float>::min();

// Written so that a NaN fails.
template <typename T>
absl::Status CheckRange(absl::string_view field, T value, T low, T high, absl::string_view wanted) {
  if (low <= value && value <= high) return absl::OkStatus();
  return InvalidArgument(field, " must be ", wanted, ", not ", value);
}

template <typename T>
absl::Status CheckRange(absl::string_view field, T value, T low, T high) {
  if (low <= value && value <= high) return absl::OkStatus();
  return InvalidArgument(field, " must be from ", low, " to ", high, ", not ", value);
}

absl::Status CheckTokens(absl::string_view field, std::span<const TokenId> tokens, int vocab_size) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size) {
      return InvalidArgument(field, " has the token id ", token,
                             ", but the model's ids go from 0 to ", vocab_size - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLength(const Request& request, int max_model_len) {
  const int64_t prompt_length = std::ssize(request.prompt);
  if (prompt_length == 0) return InvalidArgument("prompt is empty; give at least one token");
  const int max_tokens = request.max_tokens.value_or(1);
  if (max_tokens < 0) return InvalidArgument("max_tokens must be 0 or more, not ", max_tokens);
  if (prompt_length + max_tokens <= max_model_len) return absl::OkStatus();
  if (prompt_length >= max_model_len) {
    return InvalidArgument("prompt has ", prompt_length, " tokens, but the context holds ",
                           max_model_len, ", the answer included; shorten the prompt");
  }
  return InvalidArgument("prompt has ", prompt_length, " tokens and max_tokens is ", max_tokens,
                         ", but the context holds ", max_model_len, "; lower max_tokens to ",
                         max_model_len - prompt_length, " or shorten the prompt");
}

absl::Status CheckSampling(const SamplingParams& sampling) {
  RETURN_IF_ERROR(CheckRange("temperature", sampling.temperature, 0.0F, kLargest, "0 or more"));
  RETURN_IF_ERROR(CheckRange("top_k", sampling.top_k, 0, std::numeric_limits<int>::max(),
                             "positive, or 0 to keep all tokens"));
  RETURN_IF_ERROR(CheckRange("top_p", sampling.top_p, kSmallest, 1.0F, "above 0 and at most 1"));
  RETURN_IF_ERROR(CheckRange("min_p", sampling.min_p, 0.0F, 1.0F));
  RETURN_IF_ERROR(CheckRange("repetition_penalty", sampling.repetition_penalty, kSmallest, kLargest,
                             "above 0"));
  RETURN_IF_ERROR(CheckRange("frequency_penalty", sampling.frequency_penalty, -2.0F, 2.0F));
  return CheckRange("presence_penalty", sampling.presence_penalty, -2.0F, 2.0F);
}

absl::Status CheckBiases(const std::vector<LogitBias>& biases, int vocab_size) {
  if (biases.size() > kMaxLogitBiases) {
    return InvalidArgument("logit_bias has ", biases.size(), " entries; the most allowed is ",
                           kMaxLogitBiases);
  }
  for (const LogitBias& entry : biases) {
    RETURN_IF_ERROR(CheckTokens("logit_bias", {&entry.token, 1}, vocab_size));
    RETURN_IF_ERROR(CheckRange("logit_bias", entry.bias, -100.0F, 100.0F));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateRequest(const Request& request, const RequestLimits& limits) {
  RETURN_IF_ERROR(CheckLength(request, limits.max_model_len));
  RETURN_IF_ERROR(CheckTokens("prompt", request.prompt, limits.vocab_size));
  RETURN_IF_ERROR(CheckTokens("stop_token_ids", request.stop_token_ids, limits.vocab_size));
  RETURN_IF_ERROR(CheckSampling(request.sampling));
  RETURN_IF_ERROR(CheckBiases(request.logit_bias, limits.vocab_size));
  const int most_logprobs = std::min(kMaxTopLogprobs, limits.vocab_size);
  RETURN_IF_ERROR(CheckRange("logprobs", request.num_top_logprobs, 0, most_logprobs));
  return CheckRange("prompt_logprobs", request.num_prompt_top_logprobs.value_or(0), 0,
                    most_logprobs);
}

}  // namespace lockstep
