#include <array>
#include <random>

#include "tests/plan/support.h"
#include "worker/plan/ledger_table.h"

namespace lockstep {
namespace {

using testing::Contains;

TEST(UnlikeGpus, AreFilled) {
  // Gemma's 50 GiB of weights are more than twice what the smaller card holds.
  const std::vector<RankResources> gpus = {{48 * kGiB}, {24 * kGiB}};
  for (const char* name : {"gemma-3-27b-it", "llama-3.1-8b", "codellama-13b-awq"}) {
    ASSERT_OK_AND_ASSIGN(const JobPlan job, PlanJob(Config(name), {.device = Device::kCuda}, gpus));
    ExpectSound(job);
    for (const RankPlan& rank : job.ranks) {
      EXPECT_GT(rank.ledger.peak_bytes(), 0.97 * rank.ledger.budget_bytes) << name;
    }
  }
}

TEST(UnlikeGpus, AreThoseWhoseBudgetsDiffer) {
  EXPECT_TRUE(IsCutEvenly(LlamaOn({{24124 * kMiB}, {24080 * kMiB}, {24000 * kMiB}}).value()));
  EXPECT_TRUE(IsCutEvenly(LlamaOn({{24 * kGiB}, {24 * kGiB, 1, 8 * kGiB}}).value()));
  const std::vector<RankResources> unlike = {{48 * kGiB}, {24 * kGiB}};
  EXPECT_FALSE(IsCutEvenly(LlamaOn(unlike).value()));
  EXPECT_FALSE(IsCutEvenly(LlamaOn(unlike, {.memory_limit_bytes = 40 * kGiB}).value()));
  EXPECT_TRUE(IsCutEvenly(LlamaOn(unlike, {.memory_limit_bytes = 20 * kGiB}).value()));
  EXPECT_TRUE(IsCutEvenly(LlamaOn(unlike, {.tensor_split = {2, 2}}).value()));
  EXPECT_TRUE(IsCutEvenly(PlanJob(Config("llama-3.1-8b"), {}, unlike).value()));  // CPUs.
}

TEST(UnlikeGpus, KeepTheirSharesBesideANeighbour) {
  const std::string name = "gemma-3-27b-it";
  const Machine machine = {.gpus = {{80 * kGiB, 45 * kGiB}, {40 * kGiB}}};
  EXPECT_THAT(Advice(name, {}, machine, 2), Contains("--tensor-split 1,1"));
  const auto lines = [&](const Machine& gpus) {
    return SharesTable(DraftJob(Config(name), {.device = Device::kCuda}, gpus.Divide(2, {}))->job);
  };
  EXPECT_EQ(lines(machine), lines({.gpus = {{80 * kGiB}, {40 * kGiB}}}));
}

TEST(UnlikeGpus, NeverFitLessThanEvenlyNorMuchLessThanByTheirSizes) {
  const std::array configs = {Config("llama-3.2-1b"), Config("llama-3.1-8b"),
                              Config("gemma-3-27b-it"), Config("codellama-13b-awq")};
  std::mt19937_64 random(2);
  int num_compared = 0;
  for (int round = 0; round < 400; ++round) {
    SCOPED_TRACE(round);
    const ModelConfig& config = configs[round % configs.size()];
    std::vector<RankResources> gpus(2 + random() % 5);
    std::vector<double> sizes;
    for (RankResources& gpu : gpus) {
      sizes.push_back(gpu.memory_bytes = (4 + random() % 60) * kGiB);
    }
    EngineOptions options = {.device = Device::kCuda, .deterministic = random() % 4 == 0};
    if (random() % 2 == 0) options.max_model_len = 1 + random() % config.max_positions;
    if (random() % 4 == 0) options.kv_cache_memory_bytes = (1 + random() % 8) * kGiB;
    const auto pages = [&](std::vector<double> split) {
      options.tensor_split = std::move(split);
      const absl::StatusOr<Draft> draft = DraftJob(config, options, gpus);
      return draft.ok() && draft->fits() ? draft->job.pool.ceiling_pages : 0;
    };
    const int even = pages(std::vector<double>(gpus.size(), 1));
    EXPECT_GE(pages({}), even);
    EXPECT_GE(pages({}), 0.97 * pages(sizes));
    num_compared += even > 0;
  }
  EXPECT_GT(num_compared, 200);
}

}  // namespace
}  // namespace lockstep
