#include "worker/backend/cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

namespace lockstep {
namespace {

ReadoutResult Read(const std::vector<float>& logits, const Readout& readout,
                   const std::vector<TokenId>& history = {0},
                   const std::vector<LogitBias>& biases = {}) {
  std::vector<float> scratch(2 * logits.size(), NAN);
  return ReadLogits(*SupportedCpuKernels().front(), readout, biases, history, logits, scratch);
}

// Temperature, top-k, top-p and min-p as transformers defines them, by sorting.
std::vector<double> Distribution(const std::vector<float>& logits, const SamplingParams& params) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int token) { return logits[token]; });
  if (params.top_k > 0) order.resize(std::min<size_t>(params.top_k, order.size()));

  std::vector<double> weights(logits.size());
  for (const int token : order) weights[token] = std::exp(logits[token] / params.temperature);
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const double droppable = (1 - params.top_p) * total();
  double tail = 0;
  for (size_t i = order.size() - 1; i > 0; --i) {
    tail += weights[order[i]];
    if (tail <= droppable || weights[order[i]] < params.min_p * weights[order[0]]) {
      weights[order[i]] = 0;
    }
  }
  const double kept = total();
  for (double& weight : weights) weight /= kept;
  return weights;
}

TEST(Sampler, DrawsFromTheFilteredDistribution) {
  std::mt19937 random(3);
  std::vector<float> logits(37);
  for (float& logit : logits) logit = std::uniform_real_distribution<float>(-2, 2)(random);

  for (SamplingParams params :
       std::vector<SamplingParams>{{},
                                   {.temperature = 0.5F},
                                   {.top_k = 5},
                                   {.top_k = 1000},
                                   {.top_p = 0.7F},
                                   {.top_p = 1e-6F},
                                   {.min_p = 0.3F},
                                   {.temperature = 2, .top_k = 20, .top_p = 0.8F, .min_p = 0.4F}}) {
    constexpr int kDraws = 20000;
    std::vector<int> counts(logits.size());
    for (int draw = 0; draw < kDraws; ++draw) {
      params.seed = draw / 100;  // Neighbouring seeds and positions must both be independent.
      const std::vector<TokenId> history(1 + draw % 100);
      ++counts[Read(logits, {.target = kSampled, .sampling = params}, history).chosen.token];
    }
    const std::vector<double> expected = Distribution(logits, params);
    for (size_t token = 0; token < logits.size(); ++token) {
      const double p = expected[token];
      EXPECT_NEAR(counts[token], kDraws * p, 4.5 * std::sqrt(kDraws * p * (1 - p))) << token;
    }
  }
}

TEST(Sampler, PenaltiesSeeThePromptOrTheOutputAsTheyShould) {
  // Token 0 is in the prompt; 1 is in the output twice and 2 once; 3 is new.
  const auto greedy = [](const std::vector<float>& logits, SamplingParams params) {
    params.temperature = 0;
    const Readout readout = {.target = kSampled, .prompt_length = 1, .sampling = params};
    return Read(logits, readout, {0, 1, 2, 1}).chosen.token;
  };
  EXPECT_EQ(greedy({4, 0, 0, 1.9F}, {.repetition_penalty = 2}), 0);
  EXPECT_EQ(greedy({4, 0, 0, 2.1F}, {.repetition_penalty = 2}), 3);
  EXPECT_EQ(greedy({0, 4, 0, 1.9F}, {.repetition_penalty = 2}), 1);  // Once, however often seen.
  EXPECT_EQ(greedy({-1, -9, -9, -1.9F}, {.repetition_penalty = 2}), 3);
  EXPECT_EQ(greedy({1, 0, 0, 0.9F}, {.frequency_penalty = 1, .presence_penalty = 1}), 0);
  EXPECT_EQ(greedy({0, 3, 2.1F, 0}, {.frequency_penalty = 1}), 2);
  EXPECT_EQ(greedy({0, 3, 1.9F, 0}, {.frequency_penalty = 1}), 1);
  EXPECT_EQ(greedy({0, 3, 2.9F, 1.9F}, {.presence_penalty = 1}), 1);
  EXPECT_EQ(greedy({0, 3, 2.9F, 2.1F}, {.presence_penalty = 1}), 3);
  EXPECT_EQ(greedy({1, 900, 1, 2}, {.repetition_penalty = 1e-37F}), 0);  // No infinity.
}

TEST(Sampler, LogprobsAreRaw) {
  const std::vector<float> logits = {std::log(2.F), std::log(5.F), std::log(1.F), std::log(2.F)};
  const ReadoutResult result = Read(
      logits,
      {.target = kSampled, .num_top = 3, .sampling = {.presence_penalty = 2, .temperature = 0.1F}},
      {2}, {{2, 50}});
  const auto is = [](TokenId token, double probability) {
    return testing::FieldsAre(token, testing::FloatNear(std::log(probability), 1e-6));
  };
  EXPECT_THAT(result.chosen, is(2, 0.1));
  EXPECT_THAT(result.top[0], is(1, 0.5));
  EXPECT_THAT(result.top[1], is(0, 0.2));
  EXPECT_THAT(result.top[2], is(3, 0.2));
  EXPECT_THAT(Read(logits, {.target = 3}).chosen, is(3, 0.2));
}

TEST(Sampler, ExtremeTemperaturesStillChoose) {
  for (const float temperature : {1e-44F, 1e-5F}) {
    const Readout readout = {.target = kSampled, .sampling = {.temperature = temperature}};
    EXPECT_EQ(Read({1, 3, 2}, readout).chosen.token, 1);
  }
  EXPECT_EQ(Read({1, 3, 2}, {.target = kSampled, .sampling = {.temperature = 3e38F, .top_k = 1}})
                .chosen.token,
            1);
}

}  // namespace
}  // namespace lockstep
