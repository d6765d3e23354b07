// The CUDA back end's KV cache as it grows, moves, shrinks and is swapped, on emulated GPUs.

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <numeric>

#include "tests/engine/test_job.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using enum PageCopy::Route;

void ResizeAndWait(Rank& rank, int num_pages) {
  rank.ResizeKv(num_pages);
  do {
    rank.SurveyMemory();
  } while (std::ranges::any_of(rank.memory_reports(), &MemoryReport::is_resizing));
}

// One sequence, through steps written by hand. Its penalties read the table of tokens.
class HandSteps {
 public:
  static constexpr int kPromptLength = 45;
  static constexpr int kNumBlocks = 2;

  explicit HandSteps(Rank& rank, uint64_t first_number = 0)
      : rank_(rank), plan_{first_number}, tokens_(kPromptLength) {
    std::iota(tokens_.begin(), tokens_.end(), 1);
  }

  int num_pages() const { return kNumBlocks * static_cast<int>(rank_.job().kv.groups().size()); }
  uint64_t next_number() const { return plan_.number; }
  const std::vector<float>& logprobs() const { return logprobs_; }
  const std::vector<TokenId>& tokens() const { return tokens_; }

  // All of these add to the next step.
  void Assign(int slot, int first_page, Range blocks = {0, kNumBlocks}) {
    for (const KvLayout::Group& group : rank_.job().kv.groups()) {
      for (int block = blocks.begin; block < blocks.end; ++block) {
        plan_.pages.push_back({rank_.job().kv.TableIndex(slot, group, block), first_page++});
      }
    }
  }
  void Copy(PageCopy::Route route, int from, int to) {
    for (int i = 0; i < num_pages(); ++i) plan_.copies.push_back({route, from + i, to + i});
  }
  void Restore(int slot) {
    plan_.restored.push_back({slot, {0, num_computed_}});
    std::copy_n(tokens_.begin(), num_computed_, std::back_inserter(plan_.restored_tokens));
  }
  void Compute(int slot) {
    plan_.chunks = {{slot, {num_computed_, static_cast<int>(tokens_.size())}}};
    plan_.tokens.assign(tokens_.begin() + num_computed_, tokens_.end());
    num_computed_ = static_cast<int>(tokens_.size());
    // A penalty below one rewards, so every sample is another of the prompt's tokens.
    plan_.readouts = {
        {.row = plan_.num_rows() - 1,
         .target = kSampled,
         .prompt_length = kPromptLength,
         .sampling = {.repetition_penalty = 0.01F, .presence_penalty = 1e6, .temperature = 0}}};
  }

  void Run() {
    ASSERT_OK(rank_.Launch(plan_));
    ASSERT_OK_AND_ASSIGN(const auto results, rank_.Wait());
    ASSERT_EQ(results.size(), plan_.readouts.size());
    for (const ReadoutResult& result : results) {
      ASSERT_TRUE(result.finite);
      tokens_.push_back(result.chosen.token);
      logprobs_.push_back(result.chosen.logprob);
    }
    plan_.Clear();
    ++plan_.number;
  }

 private:
  Rank& rank_;
  StepPlan plan_;
  std::vector<TokenId> tokens_;
  int num_computed_ = 0;
  std::vector<float> logprobs_;
};

// In bf16, for the fast kernels. Fresh memory and the swap area are full of NaN.
TEST(CudaMemory, ASequenceGoesOnUnchangedWhereverItsPagesGo) {
  const EngineOptions options = {.device = Device::kCuda,
                                 .threads = 1,
                                 .max_model_len = 2048,
                                 .max_num_seqs = 4,
                                 .max_num_batched_tokens = 48,
                                 .swap_space_bytes = 1 << 20};
  WithRanks(Fixture("models/gemma3"), options, 2, [](Rank& rank) {
    const JobPlan& job = rank.job();
    HandSteps steps(rank);
    const int size = steps.num_pages();
    const int top = job.pool.ceiling_pages - size;
    ASSERT_GE(top * job.ranks[0].page_bytes, job.ranks[0].ledger.kv_floor_bytes);

    ResizeAndWait(rank, job.pool.ceiling_pages);
    for (const int slot : {0, 1, 2, 3}) {
      steps.Assign(slot, top);
      steps.Assign(slot, top, {2, 4});
    }
    steps.Compute(0);
    steps.Run();

    // A step with no rows. After it, all the other entries of the table lead to unmapped addresses.
    steps.Copy(kWithinCache, top, 2);
    steps.Copy(kWithinCache, 2, 1);  // These overlap, so they cannot be one copy.
    steps.Assign(0, 1);
    steps.Run();
    ResizeAndWait(rank, job.pool.floor_pages);
    for (int i = 0; i < std::ssize(job.ranks); ++i) {
      EXPECT_EQ(rank.measured_memory()[i].kv_committed_bytes, job.ranks[i].ledger.kv_floor_bytes);
    }
    steps.Compute(0);
    steps.Run();

    steps.Copy(kToSwap, 1, 3);
    steps.Run();
    // A decode step, so a graph.
    steps.Copy(kFromSwap, 3, 20);
    steps.Assign(3, 20);
    steps.Restore(3);
    steps.Compute(3);
    steps.Run();

    HandSteps still(rank, steps.next_number());
    still.Assign(1, 40);
    for (int i = 0; i < 3; ++i) {
      still.Compute(1);
      still.Run();
    }
    EXPECT_EQ(steps.tokens(), still.tokens());
    EXPECT_EQ(steps.logprobs(), still.logprobs());
    ASSERT_OK(rank.DismissFollowers());
  });
}

TEST(CudaMemory, AGrowthThatFailsHalfwayLeavesNothingBehind) {
  setenv("LOCKSTEP_EMULATED_FAULT", "page_tables", true);
  const EngineOptions options = {.device = Device::kCuda,
                                 .threads = 1,
                                 .max_model_len = 2048,
                                 .max_num_seqs = 2,
                                 .max_num_batched_tokens = 48};
  WithRanks(Fixture("models/gemma3"), options, 1, [](Rank& rank) {
    const JobPlan& job = rank.job();
    const MeasuredMemory before = rank.measured_memory()[0];
    ASSERT_TRUE(before.overhead_bytes.has_value());
    for (int attempt = 0; attempt < 2; ++attempt) {
      ResizeAndWait(rank, job.pool.ceiling_pages);
      ResizeAndWait(rank, job.pool.floor_pages);
      EXPECT_EQ(rank.measured_memory()[0].overhead_bytes, before.overhead_bytes);
    }
    ResizeAndWait(rank, job.pool.ceiling_pages);
    EXPECT_EQ(rank.measured_memory()[0].kv_committed_bytes, before.kv_committed_bytes);
    EXPECT_LT(before.kv_committed_bytes, job.ranks[0].ledger.kv_ceiling_bytes);

    HandSteps steps(rank);
    steps.Assign(0, 0);
    steps.Compute(0);
    steps.Run();
    ASSERT_OK(rank.DismissFollowers());
  });
  unsetenv("LOCKSTEP_EMULATED_FAULT");
}

struct Outcome {
  std::vector<std::vector<TokenId>> outputs;
  EngineLoad load;
};

// They begin alike, for two blocks, and end at different times.
Outcome Serve(const std::string& family, EngineOptions options) {
  std::vector<Request> requests(8);
  for (int i = 0; i < std::ssize(requests); ++i) {
    std::vector<TokenId> prompt(80 + i, 100 + i);
    std::iota(prompt.begin(), prompt.begin() + 66, 1);
    requests[i] = {.prompt = std::move(prompt),
                   .max_tokens = 20 + 3 * i,
                   .sampling = {.repetition_penalty = i % 2 == 0 ? 0.5F : 1.5F,
                                .frequency_penalty = i % 3 == 0 ? 1.0F : 0,
                                .temperature = i % 4 == 3 ? 1.5F : 0,
                                .seed = static_cast<uint64_t>(i)}};
  }
  options.precision = Precision::kFloat32;
  options.threads = 1;
  options.max_model_len = 160;
  options.max_num_seqs = 8;
  options.max_num_batched_tokens = 40;

  Outcome outcome;
  WithRanks(Fixture("models") / family, options, 2, [&](Rank& rank) {
    Coordinator coordinator(rank);
    for (const RequestUpdate& answer : ServeAll(coordinator, requests)) {
      EXPECT_OK(answer.error);
      std::vector<TokenId>& output = outcome.outputs.emplace_back();
      for (const ScoredToken& scored : answer.output) output.push_back(scored.token);
    }
    outcome.load = coordinator.load();
  });
  return outcome;
}

class CudaKv : public testing::TestWithParam<std::pair<std::string, int64_t>> {};

TEST_P(CudaKv, GivesTheCpusTokensThroughPrefixHitsSwapAndShrinking) {
  const auto& [family, small_cache_bytes] = GetParam();
  const Outcome on_cpu = Serve(family, {.device = Device::kCpu, .enable_prefix_caching = false});

  // With no idle time the cache shrinks whenever a request ends, and the others' blocks move.
  const Outcome elastic = Serve(family, {.device = Device::kCuda, .kv_idle_seconds = 0});
  EXPECT_EQ(elastic.outputs, on_cpu.outputs);
  EXPECT_GT(elastic.load.num_cached_tokens, 0);

  const Outcome swapped = Serve(family, {.device = Device::kCuda,
                                         .kv_cache_memory_bytes = small_cache_bytes,
                                         .swap_space_bytes = 16 << 20});
  EXPECT_EQ(swapped.outputs, on_cpu.outputs);
  EXPECT_GT(swapped.load.num_swaps, 0);
}

// The second has sliding windows.
INSTANTIATE_TEST_SUITE_P(Family, CudaKv,
                         testing::Values(std::pair("qwen3", 512 << 10),
                                         std::pair("gemma3", 448 << 10)),
                         [](const auto& test) { return test.param.first; });

}  // namespace
}  // namespace lockstep
