#include <algorithm>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/step_plan.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;

constexpr int64_t kGiB = 1 << 30;

ModelConfig Config(const std::string& name) {
  return ReadModelConfig(Fixture("configs") / name).value();
}

absl::StatusOr<JobPlan> Plan(const std::string& name, const EngineOptions& options, int num_ranks,
                             int64_t memory_bytes) {
  return PlanJob(Config(name), options, std::vector<RankResources>(num_ranks, {memory_bytes, 1}));
}

TEST(Shards, CoverTheModelAtEveryNumberOfRanks) {
  for (const auto& [heads, kv_heads] : {std::pair(9, 3), {32, 8}, {4, 1}, {14, 2}, {40, 40}}) {
    const ModelConfig config = {
        .vocab_size = 32016, .ffn_size = 100, .num_heads = heads, .num_kv_heads = kv_heads};
    for (int num_ranks = 1; num_ranks <= heads; ++num_ranks) {
      ASSERT_OK_AND_ASSIGN(const std::vector<Shard> shards, CutModel(config, num_ranks));
      for (const auto& [part, extent] :
           {std::pair(&Shard::heads, heads), {&Shard::ffn, 100}, {&Shard::vocab, 32016}}) {
        int covered = 0;
        for (const Shard& shard : shards) {
          EXPECT_EQ((shard.*part).begin, covered);
          EXPECT_GT((shard.*part).size(), 0);
          covered = (shard.*part).end;
        }
        EXPECT_EQ(covered, extent);
      }
      for (const Shard& shard : shards) {
        for (int head = 0; head < shard.heads.size(); ++head) {
          const int kv_head = (shard.heads.begin + head) / (heads / kv_heads);
          EXPECT_TRUE(shard.kv_heads.contains(kv_head));
          EXPECT_TRUE(shard.HeadsOf(config, kv_head - shard.kv_heads.begin).contains(head));
        }
      }
    }
    EXPECT_THAT(CutModel(config, heads + 1),
                FailsWith(kInvalidArgument, absl::StrCat("-np ", heads)));
  }
}

TEST(Shards, KeepGroupsWholeWhereThatSavesKv) {
  const std::vector<Shard> shards = CutModel(Config("llama-3.1-8b"), 3).value();
  for (const Shard& shard : shards) EXPECT_LE(shard.kv_heads.size(), 3);
}

TEST(JobPlan, RanksHoldOneCopyOfTheMatrices) {
  // Llama-3.1-8B has 8,030,261,248 parameters, of which the norms are on every rank, in fp32.
  constexpr int64_t kNormParameters = 65 * 4096;
  for (const int num_ranks : {1, 2, 3, 8}) {
    ASSERT_OK_AND_ASSIGN(const JobPlan plan, Plan("llama-3.1-8b", {}, num_ranks, 80 * kGiB));
    int64_t total = 0;
    for (const RankPlan& rank : plan.ranks)
      total += rank.ledger.weights_bytes - 4 * kNormParameters;
    EXPECT_EQ(total, 2 * (8'030'261'248 - kNormParameters));
  }
}

TEST(JobPlan, SlidingLayersCostTheirWindowAndOneChunk) {
  ASSERT_OK_AND_ASSIGN(const JobPlan plan,
                       Plan("gemma-3-27b-it", {.max_num_seqs = 1}, 1, 80 * kGiB));
  constexpr int64_t kBytesPerTokenAndLayer = 2 * 16 * 128 * 2;
  EXPECT_EQ(plan.limits.max_model_len, 131072);
  EXPECT_EQ(plan.pool.ceiling_pages * plan.ranks[0].page_bytes,
            kBytesPerTokenAndLayer * (10 * 131072 + 52 * (1024 + 2048 + kBlockTokens)));
}

TEST(JobPlan, ShortensOnlyAContextThatWasLeftOpen) {
  constexpr int64_t kBytesPerToken = 32 * 2 * 8 * 128 * 2;
  EngineOptions options = {.kv_cache_memory_bytes = 4096 * kBytesPerToken};
  EXPECT_EQ(Plan("llama-3.1-8b", options, 1, 80 * kGiB)->limits.max_model_len, 4096);
  options.max_model_len = 4097;
  EXPECT_THAT(Plan("llama-3.1-8b", options, 1, 80 * kGiB), FailsWith(kOutOfRange, "4097 tokens"));
  options.max_model_len = 200000;
  EXPECT_THAT(Plan("llama-3.1-8b", options, 1, 80 * kGiB), FailsWith(kInvalidArgument, "131072"));
  EXPECT_THAT(Plan("llama-3.1-8b", {}, 1, 8 * kGiB),
              FailsWith(kOutOfRange, "15.0 GiB for weights"));
}

TEST(StepPlan, SurvivesTheWire) {
  const StepPlan sent = {.number = 9,
                         .chunks = {{3, {5, 7}}},
                         .tokens = {kSampled, 8},
                         .readouts = {{.row = 1, .sampling = {.seed = 77}}},
                         .biases = {{4, -1.5F}}};
  std::vector<std::byte> bytes;
  sent.Serialize(bytes);
  StepPlan received = {.pages = {{1, 2}}};
  received.Deserialize(bytes);
  EXPECT_EQ(received.number, 9);
  EXPECT_EQ(received.chunks.at(0).positions, (Range{5, 7}));
  EXPECT_EQ(received.tokens, sent.tokens);
  EXPECT_TRUE(received.pages.empty());
  EXPECT_EQ(received.readouts.at(0).sampling.seed, 77);
  EXPECT_EQ(received.biases.at(0).bias, -1.5F);
}

}  // namespace
}  // namespace lockstep
