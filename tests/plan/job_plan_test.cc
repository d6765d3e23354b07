#include "worker/plan/job_plan.h"

#include "tests/plan/support.h"
#include "worker/plan/job_checks.h"
#include "worker/plan/ledger_table.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;

using testing::Contains;
using testing::HasSubstr;

// Llama-3.1-8B's keys and values: 32 layers of 8 heads of 128, in bf16.
constexpr int64_t kBytesPerToken = 32 * 2 * 8 * 128 * 2;

absl::StatusOr<JobPlan> Plan(const std::string& name, const EngineOptions& options, int num_ranks,
                             int64_t memory_bytes) {
  return PlanJob(Config(name), options, std::vector<RankResources>(num_ranks, {memory_bytes, 1}));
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

TEST(JobPlan, AQuantizedCacheTakesAByteAnElementAndAFloatAVector) {
  constexpr int64_t kQuantizedBytesPerToken = 32 * 2 * 8 * (128 + 4);
  for (const auto& [dtype, line] :
       {std::pair(KvDType::kInt8, "KV cache: int8"), {KvDType::kFp8, "KV cache: fp8"}}) {
    ASSERT_OK_AND_ASSIGN(const JobPlan job,
                         LlamaOn({{40 * kGiB}, {40 * kGiB}},
                                 {.kv_cache_dtype = dtype, .kv_cache_memory_bytes = kGiB}));
    EXPECT_EQ(job.ranks[1].page_bytes, kBlockTokens * kQuantizedBytesPerToken / 2);
    EXPECT_EQ(job.limits.max_model_len, 2 * kGiB / kQuantizedBytesPerToken / 32 * 32);
    EXPECT_THAT(LedgerLines(job, {}), Contains(HasSubstr(line)));
  }
  EXPECT_THAT(
      CheckOptions({.precision = Precision::kFloat32, .kv_cache_dtype = KvDType::kBFloat16}),
      FailsWith(kInvalidArgument, "--kv-cache-dtype"));
}

TEST(JobPlan, ShortensOnlyAContextThatWasLeftOpen) {
  EngineOptions options = {.kv_cache_memory_bytes = 4096 * kBytesPerToken};
  EXPECT_EQ(Plan("llama-3.1-8b", options, 1, 80 * kGiB)->limits.max_model_len, 4096);
  options.max_model_len = 4097;
  EXPECT_THAT(Plan("llama-3.1-8b", options, 1, 80 * kGiB), FailsWith(kOutOfRange, "4097 tokens"));
  options.max_model_len = 200000;
  EXPECT_THAT(Plan("llama-3.1-8b", options, 1, 80 * kGiB), FailsWith(kInvalidArgument, "131072"));
  EXPECT_THAT(Plan("llama-3.1-8b", {}, 1, 8 * kGiB),
              FailsWith(kOutOfRange, "15.0 GiB for weights"));
}

TEST(JobPlan, TheFloorIsOneSequenceAndTheCeilingIsAllOfThem) {
  const auto kv_tokens = [](const EngineOptions& options) {
    const Ledger ledger = LlamaOn({{80 * kGiB}}, options).value().ranks[0].ledger;
    return std::pair<int, int>(ledger.kv_floor_bytes / kBytesPerToken,
                               ledger.kv_ceiling_bytes / kBytesPerToken);
  };
  EXPECT_EQ(kv_tokens({.max_num_seqs = 2}), std::pair(8192, 2 * 131072));
  EXPECT_EQ(kv_tokens({.max_model_len = 32768, .max_num_seqs = 3}), std::pair(32768, 3 * 32768));
  EXPECT_EQ(
      kv_tokens({.max_model_len = 1024, .max_num_seqs = 3, .kv_cache_policy = KvPolicy::kFixed}),
      std::pair(3072, 3072));
  EXPECT_EQ(kv_tokens({.max_model_len = 1024, .max_num_seqs = 1, .kv_cache_memory_bytes = kGiB}),
            std::pair(8192, 8192));
}

TEST(JobPlan, TheSmallestCardLimitsAnEvenSplit) {
  ASSERT_OK_AND_ASSIGN(const JobPlan unequal,
                       LlamaOn({{80 * kGiB}, {24 * kGiB}}, {.tensor_split = {1, 1}}));
  EXPECT_EQ(unequal.limiting_rank, 1);
  EXPECT_EQ(unequal.pool.ceiling_pages, LlamaOn({{24 * kGiB}, {24 * kGiB}})->pool.ceiling_pages);
  EXPECT_THAT(LedgerLines(unequal, {}).back(), HasSubstr("limited by the budget of rank 1"));
  EXPECT_EQ(LlamaOn({{80 * kGiB}}, {.max_num_seqs = 1})->limiting_rank, std::nullopt);
}

TEST(JobPlan, ABudgetIsNeverMoreThanThereIs) {
  const EngineOptions options = {.memory_limit_bytes = 50 * kGiB};
  ASSERT_OK_AND_ASSIGN(const JobPlan job, LlamaOn({{80 * kGiB}, {24 * kGiB}}, options));
  EXPECT_EQ(job.ranks[0].ledger.budget_bytes, 50 * kGiB);
  EXPECT_EQ(job.ranks[1].ledger.budget_bytes, 24 * kGiB);
}

TEST(JobPlan, NeighboursCanOnlyMakeItNotFit) {
  const JobPlan alone = LlamaOn({{24 * kGiB}}).value();
  const Ledger& ledger = alone.ranks[0].ledger;
  const int64_t spare_bytes = 24 * kGiB - ledger.fixed_bytes() - ledger.kv_floor_bytes;
  ASSERT_OK_AND_ASSIGN(const JobPlan crowded, LlamaOn({{24 * kGiB, 1, spare_bytes}}));
  EXPECT_EQ(LedgerLines(crowded, {}), LedgerLines(alone, {}));
  EXPECT_EQ(crowded.pool.ceiling_pages, alone.pool.ceiling_pages);
  const auto refused = LlamaOn({{24 * kGiB, 1, spare_bytes + 1}});
  EXPECT_THAT(refused, FailsWith(kOutOfRange, "by 1 B"));
  EXPECT_THAT(refused,
              FailsWith(kOutOfRange, "stop what else uses the GPU, or use --max-model-len"));
}

TEST(JobPlan, SwapSpaceIsOutsideTheBudgetButInsideTheHost) {
  const RankResources gpu = {.memory_bytes = 24 * kGiB, .host_bytes = 8 * kGiB};
  ASSERT_OK_AND_ASSIGN(const JobPlan job, LlamaOn({gpu}, {.swap_space_bytes = 8 * kGiB}));
  EXPECT_EQ(job.ranks[0].ledger.swap_bytes, 8 * kGiB);
  EXPECT_EQ(job.pool.ceiling_pages, LlamaOn({gpu})->pool.ceiling_pages);
  EXPECT_THAT(LlamaOn({gpu}, {.swap_space_bytes = 9 * kGiB}),
              FailsWith(kOutOfRange, "--swap-space does not fit, by 1.0 GiB"));

  const JobPlan on_cpu = Plan("llama-3.1-8b", {.swap_space_bytes = 8 * kGiB}, 1, 32 * kGiB).value();
  EXPECT_EQ(on_cpu.ranks[0].ledger.budget_bytes, 24 * kGiB);
}

TEST(JobPlan, TheFlagsExtremesOverflowNothing) {
  ModelConfig config = Config("gemma-3-27b-it");
  config.max_positions = 1 << 30;
  constexpr int64_t kHuge = (int64_t{1} << 62) - 1;
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    for (const auto kv_bytes : {std::optional<int64_t>(), std::optional(kHuge)}) {
      const EngineOptions options = {.device = device,
                                     .max_model_len = LongestContext(config),
                                     .max_num_seqs = 1 << 16,
                                     .max_num_batched_tokens = 1 << 20,
                                     .memory_limit_bytes = kHuge,
                                     .kv_cache_memory_bytes = kv_bytes,
                                     .swap_space_bytes = kHuge};
      ASSERT_OK_AND_ASSIGN(const JobPlan job, PlanJob(config, options, {{{kHuge, 1024}}}));
      EXPECT_EQ(job.pool.ceiling_pages, 1 << 30);
      EXPECT_EQ(job.pool.swap_pages, 1 << 30);
      EXPECT_GE(job.kv_capacity().num_tokens, job.limits.max_model_len);
      EXPECT_GT(job.ranks[0].ledger.overhead_bytes, 0);
      EXPECT_THAT(PlanJob(config, options, {{{kGiB, 1}}}), FailsWith(kOutOfRange, "does not fit"));
    }
  }
  EXPECT_THAT(CheckJob(config, {.max_model_len = 1 << 30}, 1),
              FailsWith(kInvalidArgument, "page table"));
}

TEST(LowerCeiling, GivesUpKvForOverheadThatWasNotPlanned) {
  const JobPlan planned = LlamaOn({{40 * kGiB}, {40 * kGiB}}).value();
  const Ledger& before = planned.ranks[1].ledger;
  JobPlan job = planned;
  const RankPlan* const ranks = job.ranks.data();
  ASSERT_OK(LowerCeiling(job, {{{}, {.overhead_bytes = 1}}}));
  EXPECT_EQ(LedgerLines(job, {}), LedgerLines(planned, {}));

  ASSERT_OK(LowerCeiling(job, {{{}, {.overhead_bytes = before.overhead_bytes + kGiB}}}));
  ExpectSound(job);
  EXPECT_EQ(job.ranks.data(), ranks);
  EXPECT_EQ(job.limiting_rank, 1);
  EXPECT_EQ(job.ranks[0].ledger.overhead_bytes, before.overhead_bytes);
  EXPECT_EQ(job.ranks[1].ledger.overhead_bytes, before.overhead_bytes + kGiB);
  EXPECT_EQ(job.ranks[0].ledger.kv_ceiling_bytes, before.kv_ceiling_bytes - kGiB);
}

TEST(LowerCeiling, NamesAWayOutThatSurvivesTheSameOverhead) {
  for (const KvPolicy policy : {KvPolicy::kElastic, KvPolicy::kFixed}) {
    EngineOptions options = {.kv_cache_policy = policy};
    JobPlan job = LlamaOn({{24 * kGiB}}, options).value();  // Its context takes all the room.
    const int ceiling_pages = job.pool.ceiling_pages;
    const MeasuredMemory measured = {.overhead_bytes = job.ranks[0].ledger.overhead_bytes + kGiB};
    const absl::Status status = LowerCeiling(job, {&measured, 1});
    ASSERT_THAT(status, FailsWith(kOutOfRange, "; use --max-model-len"));
    EXPECT_EQ(job.pool.ceiling_pages, ceiling_pages);

    const absl::string_view way = status.message().substr(status.message().find("--"));
    int num_ranks = 1;
    Apply(std::vector<std::string>(absl::StrSplit(way, ' ')), options, num_ranks);
    ASSERT_OK_AND_ASSIGN(job, LlamaOn({{24 * kGiB}}, options));
    EXPECT_OK(LowerCeiling(job, {&measured, 1}));
  }
}

}  // namespace
}  // namespace lockstep
