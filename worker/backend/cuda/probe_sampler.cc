#include <limits>

#include "kernels/cuda/sampler.h"
#include "kernels/random.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/probes.h"

namespace lockstep::cuda {
namespace {

// Two slices of the fast variant, the first of which spans both shards.
constexpr int kVocabSize = 4391;
constexpr int kShardWidth = 2208;
constexpr Range kShards[] = {{0, 2201}, {2201, kVocabSize}};

constexpr TokenId kFavourite = 4200;
constexpr TokenId kRunnerUp = 77;

// Steps of 1/16 leave many exact ties and no near ones, so rounding decides nothing.
float Logit(int index, TokenId token) {
  if (token == kFavourite) return 5;
  if (token == kRunnerUp) return 4.5F;
  return static_cast<float>(SplitMix(index, token) % 128) / 16 - 4;
}

std::vector<Readout> Readouts() {
  const auto sample = [](SamplingParams params, Range biases = {}) {
    return Readout{.row = 0,
                   .target = kSampled,
                   .num_top = 0,
                   .prompt_length = 1,
                   .biases = biases,
                   .sampling = params};
  };
  return {
      {.row = 0, .target = 2201, .num_top = 4, .biases = {}, .sampling = {}},
      // The runner-up wins, but only with both of its biases and the favourite's penalties.
      sample({.repetition_penalty = 1.2F, .frequency_penalty = 0.5F, .temperature = 0}, {0, 2}),
      sample({.temperature = 0.7F, .seed = 1}),
      sample({.temperature = 3, .top_k = 20, .top_p = 0.5F, .seed = 2}),
      sample({.top_p = 0.25F, .seed = 3}),
      sample({.temperature = 2, .min_p = 0.5F, .seed = 4}),
      sample({}),  // Its logits overflow.
  };
}

}  // namespace

std::vector<float> ProbeSampler(Variant variant) {
  const std::vector<Readout> cases = Readouts();
  const int num_readouts = static_cast<int>(cases.size());
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  std::vector<float> shards;
  for (const Range shard : kShards) {
    for (int index = 0; index < num_readouts; ++index) {
      for (TokenId token = shard.begin; token < shard.begin + kShardWidth; ++token) {
        const bool overflows = index == num_readouts - 1 && token == kFavourite;
        shards.push_back(shard.contains(token) && !overflows ? Logit(index, token) : kNan);
      }
    }
  }

  const DeviceArray readouts(cases);
  const DeviceArray logits(shards);
  const DeviceArray vocab_of_rank(std::vector<Range>{kShards[0], kShards[1]});
  const DeviceArray rows(std::vector<RowInput>{{.slot = 0, .position = 2}});
  const DeviceArray history(std::vector<TokenId>{kRunnerUp, kFavourite, kFavourite});
  const DeviceArray biases(std::vector<LogitBias>{{kRunnerUp, 0.2F}, {kRunnerUp, 0.2F}});
  const DeviceArray scratch(std::vector<char>(SamplerScratchBytes(num_readouts, kVocabSize)));
  const DeviceArray results(std::vector<ReadoutResult>(cases.size()));
  ReadLogits(variant,
             {.readouts = readouts.data(),
              .num_readouts = num_readouts,
              .rows = rows.data(),
              .biases = biases.data(),
              .history = {history.data(), history.size()},
              .logits = logits.data(),
              .vocab_of_rank = vocab_of_rank.data(),
              .num_ranks = vocab_of_rank.size(),
              .shard_width = kShardWidth,
              .vocab_size = kVocabSize,
              .logit_cap = 30,
              .scratch = scratch.data(),
              .results = results.data()},
             nullptr);

  std::vector<float> outputs;
  const auto add = [&](TokenLogprob entry) {
    outputs.insert(outputs.end(), {static_cast<float>(entry.token), entry.logprob});
  };
  for (int index = 0; const ReadoutResult& result : results.Read()) {
    outputs.push_back(result.finite ? 1 : 0);
    add(result.chosen);
    for (int place = 0; place < cases[index].num_top; ++place) add(result.top[place]);
    ++index;
  }
  return outputs;
}

}  // namespace lockstep::cuda
