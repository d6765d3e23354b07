#include "worker/backend/cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/random.h"

namespace lockstep {
namespace {

// The likeliest first, and among equals the lowest id.
void FindTop(std::span<const float> logits, float log_total, std::span<TokenLogprob> top) {
  if (top.empty()) return;
  std::ranges::fill(top, TokenLogprob{0, -std::numeric_limits<float>::infinity()});
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] <= top.back().logprob) continue;
    size_t place = top.size() - 1;
    for (; place > 0 && top[place - 1].logprob < logits[token]; --place)
      top[place] = top[place - 1];
    top[place] = {token, logits[token]};
  }
  for (TokenLogprob& entry : top) entry.logprob -= log_total;
}

// Touches only the entries of tokens in the history, so `counts` needs no clearing.
void Penalize(const SamplingParams& params, std::span<const TokenId> history, int prompt_length,
              std::span<float> logits, std::span<float> counts) {
  if (!HasPenalties(params)) return;
  constexpr float kDone = -1;
  for (const TokenId token : history) counts[token] = 0;
  for (const TokenId token : history.subspan(prompt_length)) ++counts[token];
  for (const TokenId token : history) {
    const float count = std::exchange(counts[token], kDone);
    if (count != kDone) logits[token] = Penalized(params, logits[token], count);
  }
}

// Top-k, top-p and min-p each keep the tokens above some weight. The greatest weight is 1.
float LeastWeightKept(const CpuKernels& kernels, const SamplingParams& params,
                      std::span<const float> weights) {
  const int size = static_cast<int>(weights.size());
  float floor = std::numeric_limits<float>::min();
  if (HasTopK(params, size)) {
    floor = HighestFloor(floor, [&](float candidate) {
      return kernels.count_from(weights.data(), size, candidate) >=
             static_cast<float>(params.top_k);
    });
  }
  if (params.top_p < 1) {
    const float wanted = params.top_p * kernels.sum_from(weights.data(), size, floor);
    floor = HighestFloor(floor, [&](float candidate) {
      return kernels.sum_from(weights.data(), size, candidate) >= wanted;
    });
  }
  return std::max(floor, params.min_p);
}

// A race: each token draws an exponential time, divided by its weight, and the earliest wins. A
// token's draw depends on nothing but its id and the key.
TokenId Draw(std::span<const float> weights, float floor, uint64_t key) {
  TokenId winner = 0;
  double earliest = std::numeric_limits<double>::infinity();
  for (TokenId token = 0; token < std::ssize(weights); ++token) {
    if (weights[token] < floor) continue;
    const double uniform = UniformDraw(key, token);
    // -log(1 - u) is at least u, so nearly every token loses without a logarithm.
    if (uniform >= earliest * weights[token]) continue;
    if (const double time = -std::log1p(-uniform) / weights[token]; time < earliest) {
      earliest = time;
      winner = token;
    }
  }
  return winner;
}

// Turns `logits` into weights on the way.
TokenId Sample(const CpuKernels& kernels, const SamplingParams& params, int position,
               std::span<float> logits) {
  const int size = static_cast<int>(logits.size());
  const float max = kernels.max(logits.data(), size);
  if (IsGreedy(params)) {
    return static_cast<TokenId>(std::find(logits.begin(), logits.end(), max) - logits.begin());
  }
  kernels.exponentiate(logits.data(), size, max, 1 / params.temperature, logits.data());
  return Draw(logits, LeastWeightKept(kernels, params, logits), DrawKey(params.seed, position));
}

}  // namespace

ReadoutResult ReadLogits(const CpuKernels& kernels, const Readout& readout,
                         std::span<const LogitBias> biases, std::span<const TokenId> history,
                         std::span<const float> logits, std::span<float> scratch) {
  const int size = static_cast<int>(logits.size());
  const std::span<float> adjusted = scratch.first(size);
  ReadoutResult result = {};
  const float max = kernels.max(logits.data(), size);
  result.finite = std::isfinite(max);
  if (!result.finite) return result;

  const float log_total =
      max + std::log(kernels.exponentiate(logits.data(), size, max, 1, adjusted.data()));
  FindTop(logits, log_total, std::span(result.top).first(readout.num_top));

  TokenId token = readout.target;
  if (token == kSampled) {
    std::ranges::copy(logits, adjusted.begin());
    for (const LogitBias& entry : biases) adjusted[entry.token] += entry.bias;
    Penalize(readout.sampling, history, readout.prompt_length, adjusted, scratch.subspan(size));
    token = Sample(kernels, readout.sampling, static_cast<int>(history.size()), adjusted);
  }
  result.chosen = {token, logits[token] - log_total};
  return result;
}

}  // namespace lockstep
