// The whole CUDA back end, on emulated GPUs.

#include <algorithm>
#include <cmath>

#include "tests/engine/recorded_logits.h"
#include "tests/engine/test_job.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

// Three sequences read the recorded tokens in chunks of these sizes, then one by one. So there are
// steps for cuBLASLt and for our own matmul, mixed ones, and decode steps of 3, 2 and 1 rows.
const std::vector<std::vector<int>> kChunks = {{70, 40, 0}, {1, 47, 84}, {20, 3, 1}, {1, 1, 5}};
constexpr int kNumSlots = 3;

void ScoreRecordedTokens(Rank& rank, RecordedLogits& recorded) {
  const std::vector<TokenId>& tokens = recorded.tokens();
  const int length = static_cast<int>(tokens.size());
  std::array<int, kNumSlots> done = {};
  for (StepPlan plan; std::ranges::min(done) < length; ++plan.number) {
    plan.Clear();
    if (plan.number == 0) plan.pages = PagesForSlots(rank.job(), kNumSlots, length);
    std::vector<int> positions;
    for (int slot = 0; slot < kNumSlots; ++slot) {
      const int size = plan.number < kChunks.size() ? kChunks[plan.number][slot] : 1;
      const Chunk chunk = {slot, {done[slot], std::min(done[slot] + size, length)}};
      if (chunk.positions.size() == 0) continue;
      plan.chunks.push_back(chunk);
      for (int& position = done[slot]; position < chunk.positions.end; ++position) {
        plan.readouts.push_back({plan.num_rows(), tokens[(position + 1) % length], 8});
        plan.tokens.push_back(tokens[position]);
        positions.push_back(position);
      }
    }
    ASSERT_OK(rank.Launch(plan));
    ASSERT_OK_AND_ASSIGN(const auto results, rank.Wait());
    for (int row = 0; row < plan.num_rows(); ++row) {
      recorded.Compare(positions[row], plan.readouts[row], results[row]);
    }
  }
  ASSERT_OK(rank.DismissFollowers());
}

class CudaReference : public testing::TestWithParam<std::string> {
 protected:
  static RecordedLogits Run(int num_ranks, Precision precision, bool eager,
                            KvDType kv_dtype = KvDType::kAuto) {
    const std::filesystem::path folder = Fixture("models") / GetParam();
    RecordedLogits recorded(folder);
    const EngineOptions options = {.device = Device::kCuda,
                                   .precision = precision,
                                   .kv_cache_dtype = kv_dtype,
                                   .threads = 1,
                                   .max_model_len = 100,
                                   .max_num_seqs = 4,
                                   .max_num_batched_tokens = 132,
                                   .kv_cache_policy = KvPolicy::kFixed,
                                   .enforce_eager = eager};
    WithRanks(folder, options, num_ranks, [&](Rank& rank) { ScoreRecordedTokens(rank, recorded); });
    return recorded;
  }
};

// Numbers of ranks, and whether to do without graphs.
constexpr std::pair<int, bool> kJobs[] = {{1, false}, {2, false}, {2, true}, {3, false}};

// The fast kernels. Both sides round at every operation, so it is their mean errors that can be
// ranked; a largest error is one draw from a long tail, and only guards against a lone fault.
TEST_P(CudaReference, InBFloat16IsAsCloseAsTransformersWithAndWithoutGraphs) {
  for (const auto& [num_ranks, eager] : kJobs) {
    const RecordedLogits recorded = Run(num_ranks, Precision::kAuto, eager);
    const Errors& theirs = recorded.theirs_in_bfloat16();
    EXPECT_LE(recorded.ours().mean(), theirs.mean()) << num_ranks;
    EXPECT_LE(recorded.ours().largest(), 2 * theirs.largest()) << num_ranks;
  }
}

// The plain twins, which hold all the rest of the back end to the tight tolerance.
TEST_P(CudaReference, InFloat32MatchesWithAndWithoutGraphs) {
  for (const auto& [num_ranks, eager] : kJobs) {
    EXPECT_LE(Run(num_ranks, Precision::kFloat32, eager).ours().largest(), kFloat32Tolerance)
        << num_ranks;
  }
}

INSTANTIATE_TEST_SUITE_P(Family, CudaReference, testing::ValuesIn(TinyModels()),
                         [](const auto& test) { return test.param; });

class CudaQuantizedKv : public CudaReference {};

// The cache's rounding adds to that of bf16. Some of qwen2's layers slide.
TEST_P(CudaQuantizedKv, IsAsCloseAsItsRoundingAllows) {
  const KvDType dtype = GetParam() == "qwen2" ? KvDType::kInt8 : KvDType::kFp8;
  const RecordedLogits recorded = Run(2, Precision::kAuto, /*eager=*/false, dtype);
  EXPECT_LE(recorded.ours().mean(),
            std::hypot(1, TimesCoarserThanBFloat16(dtype)) * recorded.theirs_in_bfloat16().mean());
}

INSTANTIATE_TEST_SUITE_P(Family, CudaQuantizedKv, testing::Values("qwen2", "llama3", "gpt2"),
                         [](const auto& test) { return test.param; });

// Two steps are in flight, so samples feed the next step on the device, requests stop a step late,
// and pages are reused while their last owner's step is still queued.
TEST(CudaServing, SamplesWhatTheCpuDoesThroughBatchingAndPreemption) {
  std::vector<Request> requests(20);
  for (int i = 0; i < std::ssize(requests); ++i) {
    requests[i] = {.prompt = std::vector<TokenId>(25 + i % 7, 10 + i),
                   .max_tokens = 10 + i % 9,
                   .sampling = {.repetition_penalty = i % 3 == 0 ? 1.3F : 1,
                                .presence_penalty = i % 5 == 0 ? 1.0F : 0,
                                .temperature = i % 2 == 0 ? 0 : 1.5F,
                                .top_k = i % 4 == 1 ? 30 : 0,
                                .top_p = i % 4 == 3 ? 0.9F : 1,
                                .seed = static_cast<uint64_t>(i)},
                   .logit_bias = {{i % 4 == 0 ? 7 : 8, 6}},
                   .stop_token_ids = {7}};
  }
  int64_t num_preemptions = 0;
  const auto serve = [&](Device device) {
    const EngineOptions options = {.device = device,
                                   .precision = Precision::kFloat32,
                                   .max_model_len = 64,
                                   .max_num_seqs = 20,
                                   .max_num_batched_tokens = 300,
                                   .kv_cache_memory_bytes = 21 * (64 << 10)};  // 21 pages
    std::vector<std::vector<TokenId>> outputs;
    WithRanks(Fixture("models/smollm2"), options, 2, [&](Rank& rank) {
      Coordinator coordinator(rank);
      for (const RequestUpdate& answer : ServeAll(coordinator, requests)) {
        EXPECT_OK(answer.error);
        outputs.emplace_back();
        for (const ScoredToken& scored : answer.output) outputs.back().push_back(scored.token);
      }
      num_preemptions = coordinator.load().num_preemptions;
    });
    return outputs;
  };
  const auto on_cpu = serve(Device::kCpu);
  EXPECT_EQ(serve(Device::kCuda), on_cpu);
  EXPECT_GT(num_preemptions, 0);
  EXPECT_TRUE(std::ranges::any_of(on_cpu, [](const auto& output) { return output.back() == 7; }));
}

}  // namespace
}  // namespace lockstep
