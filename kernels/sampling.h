// How a token is chosen, and what is reported about it.
#pragma once

#include <array>
#include <bit>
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

// The rules that every sampler follows, on the host or on a GPU.

constexpr bool HasPenalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.frequency_penalty != 0 ||
         params.presence_penalty != 0;
}

// For a token that is in the prompt, or `count` times in the output, or both.
constexpr float Penalized(const SamplingParams& params, float logit, float count) {
  constexpr float kLimit = 1e30F;  // An extreme penalty must not make a logit infinite.
  logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  if (count > 0) logit -= count * params.frequency_penalty + params.presence_penalty;
  return logit < -kLimit ? -kLimit : logit > kLimit ? kLimit : logit;
}

constexpr bool IsGreedy(const SamplingParams& params) {
  return params.temperature < kGreedyTemperature || params.top_k == 1;
}

constexpr bool HasTopK(const SamplingParams& params, int vocab_size) {
  return params.top_k > 0 && params.top_k < vocab_size;
}

// The highest floor from `lowest` to 1 that keeps enough. Positive floats are ordered like their
// bits, so thirty passes find it exactly, with no sort.
template <typename KeepsEnough>
constexpr float HighestFloor(float lowest, KeepsEnough keeps_enough) {
  auto low = std::bit_cast<uint32_t>(lowest);
  auto high = std::bit_cast<uint32_t>(1.0F);
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    if (keeps_enough(std::bit_cast<float>(middle))) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return std::bit_cast<float>(low);
}

}  // namespace lockstep
