// How a token is chosen, and what is reported about it.
#pragma once

#include <cstdint>

#include "worker/base/types.h"

namespace lockstep {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 1024;

// In the order applied, after the logit bias. Each default changes nothing.
struct SamplingParams {
  float repetition_penalty = 1;  // On tokens of the prompt and the output.
  float frequency_penalty = 0;   // On tokens of the output.
  float presence_penalty = 0;    // On tokens of the output.
  float temperature = 1;         // 0 takes the likeliest token.
  int32_t top_k = 0;             // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
};

struct LogitBias {
  TokenId token;
  float bias;
};

// Logprobs are raw: taken before bias, penalties and temperature.
struct TokenLogprob {
  TokenId token;
  float logprob;
};

}  // namespace lockstep
