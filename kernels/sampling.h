// How a token is chosen, and what is reported about it.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/types.h"

namespace lockstep {

// As an input: the token that an earlier step sampled for this position, which rank 0 may not have
// seen yet. As a readout's target: sample one.
inline constexpr TokenId kSampled = -1;

// Below this, only ties would be left to chance, and its inverse may overflow.
inline constexpr float kGreedyTemperature = 1e-5F;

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

// A row whose logits are wanted, to sample the next token or to score the known one.
struct Readout {
  int32_t row;
  TokenId target;
  int32_t num_top;

  // For sampling only.
  int32_t prompt_length = 0;
  Range biases;  // Within the step's list.
  SamplingParams sampling;
};

struct ReadoutResult {
  bool finite;  // If not, the logits overflowed and the rest means nothing.
  TokenLogprob chosen;
  std::array<TokenLogprob, kMaxTopLogprobs> top;  // The first `num_top`, the likeliest first.
};

}  // namespace lockstep
