#include "worker/scheduler/request.h"

#include <limits>
#include <span>

#include "worker/base/invalid_field.h"

namespace lockstep {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kSmallest = std::numeric_limits<float>::min();

// Written so that a NaN fails.
template <typename T>
absl::Status CheckRange(absl::string_view field, T value, T low, T high, absl::string_view wanted) {
  if (low <= value && value <= high) return absl::OkStatus();
  return InvalidField(field, " must be ", wanted, ", not ", value);
}

template <typename T>
absl::Status CheckRange(absl::string_view field, T value, T low, T high) {
  if (low <= value && value <= high) return absl::OkStatus();
  return InvalidField(field, " must be from ", low, " to ", high, ", not ", value);
}

absl::Status CheckTokens(absl::string_view field, std::span<const TokenId> tokens, int vocab_size) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size) {
      return InvalidField(field, " has the token id ", token, ", but the model's ids go from 0 to ",
                          vocab_size - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLength(const Request& request, int max_model_len, const FieldNames& names) {
  const int64_t prompt_length = std::ssize(request.prompt);
  if (prompt_length == 0) return InvalidField(names.prompt, " is empty; give at least one token");
  const int max_tokens = request.max_tokens.value_or(1);
  if (max_tokens < 0) return InvalidField(names.max_tokens, " must be 0 or more, not ", max_tokens);
  const int64_t room = max_model_len - prompt_length;
  if (max_tokens <= room) {
    return CheckRange<int64_t>("min_tokens", request.min_tokens, 0,
                               request.max_tokens.value_or(room));
  }
  // Clients know an overflow by these words, and trim their history.
  const std::string but =
      absl::StrCat(", but this model's maximum context length is ", max_model_len);
  if (room <= 0) {
    return InvalidField(names.prompt, " has ", prompt_length, " tokens", but,
                        ", the answer included; shorten the prompt");
  }
  return InvalidField(names.max_tokens, " is ", max_tokens, " and ", names.prompt, " has ",
                      prompt_length, " tokens", but, "; lower ", names.max_tokens, " to ", room,
                      " or shorten the prompt");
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
    return InvalidField("logit_bias", " has ", biases.size(), " entries; the most allowed is ",
                        kMaxLogitBiases);
  }
  for (const LogitBias& entry : biases) {
    RETURN_IF_ERROR(CheckTokens("logit_bias", {&entry.token, 1}, vocab_size));
    RETURN_IF_ERROR(CheckRange("logit_bias", entry.bias, -100.0F, 100.0F));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateRequest(const Request& request, const RequestLimits& limits,
                             const FieldNames& names) {
  RETURN_IF_ERROR(CheckLength(request, limits.max_model_len, names));
  RETURN_IF_ERROR(CheckTokens(names.prompt, request.prompt, limits.vocab_size));
  RETURN_IF_ERROR(CheckTokens("stop_token_ids", request.stop_token_ids, limits.vocab_size));
  RETURN_IF_ERROR(CheckSampling(request.sampling));
  RETURN_IF_ERROR(CheckBiases(request.logit_bias, limits.vocab_size));
  if (request.min_tokens > 0 &&
      request.logit_bias.size() + request.stop_token_ids.size() > kMaxLogitBiases) {
    return InvalidField("min_tokens", " allows at most ", kMaxLogitBiases,
                        " stop tokens and entries of logit_bias together");
  }
  const int most_logprobs = std::min(kMaxTopLogprobs, limits.vocab_size);
  RETURN_IF_ERROR(CheckRange(names.logprobs, request.num_top_logprobs, 0, most_logprobs));
  return CheckRange("prompt_logprobs", request.num_prompt_top_logprobs.value_or(0), 0,
                    most_logprobs);
}

}  // namespace lockstep
