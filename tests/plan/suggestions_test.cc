#include "worker/plan/suggestions.h"

#include <array>
#include <random>

#include <absl/strings/match.h>

#include "tests/plan/support.h"

namespace lockstep {
namespace {

using testing::Contains;
using testing::ElementsAre;

TEST(Suggestions, EachOneFitsWhenTaken) {
  const std::array configs = {Config("llama-3.2-1b"), Config("llama-3.1-8b"),
                              Config("gemma-3-27b-it")};
  int num_taken = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    std::mt19937_64 random(seed);
    const auto one_in = [&](int n) { return random() % n == 0; };
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    Machine machine = {.host_bytes = up_to(100 * kGiB), .num_cores = 8};
    for (int i = one_in(3) ? 0 : up_to(4); i > 0; --i) {
      const int64_t total_bytes = 4 * kGiB + up_to(60 * kGiB);
      machine.gpus.push_back({total_bytes, one_in(4) ? up_to(total_bytes) : 0});
    }
    EngineOptions options = {.device = machine.device(),
                             .precision = one_in(8) ? Precision::kFloat32 : Precision::kAuto,
                             .max_num_batched_tokens = one_in(4) ? 100'000 : 2048,
                             .swap_space_bytes = one_in(5) ? up_to(40 * kGiB) : 0};
    if (one_in(2)) options.max_model_len = up_to(131072);
    if (one_in(4)) options.kv_cache_policy = KvPolicy::kFixed;
    if (one_in(4)) options.kv_cache_memory_bytes = up_to(10 * kGiB);
    if (one_in(4)) options.memory_limit_bytes = 10 * kGiB + up_to(40 * kGiB);
    const ModelConfig& config = configs[seed % configs.size()];
    const int num_ranks = up_to(machine.gpus.empty() ? 3 : std::ssize(machine.gpus));
    if (one_in(4)) {
      for (int rank = 0; rank < num_ranks; ++rank) options.tensor_split.push_back(up_to(3));
    }

    ASSERT_OK_AND_ASSIGN(const Draft draft,
                         DraftJob(config, options, machine.Divide(num_ranks, {})));
    if (draft.fits()) {
      ExpectSound(draft.job);
      continue;
    }
    for (const Suggestion& suggestion : Suggest(config, draft, options, machine)) {
      SCOPED_TRACE(suggestion.text);
      EngineOptions changed = options;
      int ranks = num_ranks;
      Apply(suggestion.flags, changed, ranks);
      ASSERT_OK_AND_ASSIGN(const JobPlan job, PlanJob(config, changed, machine.Divide(ranks, {})));
      ExpectSound(job);
      EXPECT_EQ(job.limits.max_model_len, suggestion.max_model_len);
      EXPECT_EQ(absl::StrContains(suggestion.text, "more GPU"),
                !machine.gpus.empty() && ranks > std::ssize(machine.gpus));
      if (suggestion.flags.size() == 2 && suggestion.flags[0] == "--max-model-len") {
        ++*changed.max_model_len;
        EXPECT_FALSE(DraftJob(config, changed, machine.Divide(ranks, {}))->fits());
      }
      ++num_taken;
    }
  }
  EXPECT_GT(num_taken, 150);
}

TEST(Suggestions, KnowWhatTheMachineHas) {
  const auto in_int8 = testing::StartsWith("--quantization int8 (for a context of ");
  EXPECT_THAT(Advice("gemma-3-27b-it", {}, {.gpus = {{40 * kGiB}, {40 * kGiB}}}, 1),
              ElementsAre("-np 2", in_int8));
  EXPECT_THAT(Advice("gemma-3-27b-it", {}, {.gpus = {{40 * kGiB}}}, 1),
              ElementsAre("-np 2 (with 1 more GPU)", in_int8));
  // More CPU ranks would share the same 40 GiB. They help only against a limit for each.
  EXPECT_THAT(Advice("gemma-3-27b-it", {}, {.host_bytes = 40 * kGiB}, 1), ElementsAre(in_int8));
  EXPECT_THAT(
      Advice("gemma-3-27b-it", {.memory_limit_bytes = 40 * kGiB}, {.host_bytes = 200 * kGiB}, 1),
      Contains("-np 2"));
}

TEST(Suggestions, QuantizeTheCacheWhereThatIsEnough) {
  const Machine machine = {.gpus = {{32 * kGiB}}};
  EXPECT_THAT(Advice("llama-3.1-8b", {.max_model_len = 131072}, machine, 1),
              Contains("--kv-cache-dtype int8"));
}

TEST(Suggestions, CombineFlagsWhereNoneIsEnough) {
  const EngineOptions options = {.max_model_len = 131072, .max_num_batched_tokens = 131072};
  EXPECT_THAT(Advice("llama-3.1-8b", options, {.gpus = {{24 * kGiB}}}, 1),
              Contains(testing::MatchesRegex(
                  "--max-model-len [0-9]{4,} --max-num-batched-tokens [0-9]{4,}")));
}

TEST(DefaultNumRanks, IsTheFewestWithAUsefulContext) {
  const ModelConfig llama = Config("llama-3.1-8b");
  const auto gpus = [](int count, int64_t bytes) {
    return Machine{.gpus = std::vector<GpuMemory>(count, {bytes})};
  };
  EXPECT_EQ(DefaultNumRanks(llama, {}, {.host_bytes = kGiB}), 1);
  EXPECT_EQ(DefaultNumRanks(llama, {}, gpus(4, 24 * kGiB)), 1);
  EXPECT_EQ(DefaultNumRanks(llama, {.max_model_len = 131072}, gpus(4, 24 * kGiB)), 2);

  const Ledger ledger = LlamaOn({{80 * kGiB}}, {.max_model_len = 4096})->ranks[0].ledger;
  const EngineOptions tight = {.memory_limit_bytes = ledger.fixed_bytes() + ledger.kv_floor_bytes};
  EXPECT_EQ(DefaultNumRanks(llama, tight, gpus(4, 24 * kGiB)), 2);
  EXPECT_EQ(DefaultNumRanks(llama, tight, gpus(1, 24 * kGiB)), 1);
  EXPECT_EQ(DefaultNumRanks(llama, {}, gpus(3, 4 * kGiB)), 3);
  const Machine unlike = {.gpus = {{48 * kGiB}, {24 * kGiB}, {24 * kGiB}}};
  EXPECT_EQ(DefaultNumRanks(Config("gemma-3-27b-it"), {}, unlike), 2);
  // A second rank would add more overhead than it takes weights off the first.
  EXPECT_EQ(DefaultNumRanks(Config("llama-3.2-1b"), {}, gpus(2, 3 * kGiB)), 1);
}

}  // namespace
}  // namespace lockstep
