// Whole models with quantized weights. This file is built for each back end.

#include "tests/engine/recorded_logits.h"
#include "tests/engine/test_job.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr Device kDevice = Device::LOCKSTEP_TEST_DEVICE;

// A prefill too long for a GPU's own matmul, one that is not, and two decode steps.
constexpr std::array kChunkEnds = {0, 66, 71, 72, 73};
constexpr int kLength = kChunkEnds.back();
constexpr int kNumTop = 8;

using Visit = std::function<void(int position, const Readout&, const ReadoutResult&)>;

void Score(const fs::path& folder, EngineOptions options, int num_ranks,
           const std::vector<TokenId>& tokens, const Visit& visit) {
  options.device = kDevice;
  options.threads = options.max_num_seqs = 1;
  options.max_model_len = options.max_num_batched_tokens = kLength;
  WithRanks(folder, options, num_ranks, [&](Rank& rank) {
    StepPlan plan = {.pages = PagesForSlots(rank.job(), 1, kLength)};
    for (; plan.number + 1 < kChunkEnds.size(); ++plan.number, plan.Clear()) {
      const Range positions = {kChunkEnds[plan.number], kChunkEnds[plan.number + 1]};
      plan.chunks = {{0, positions}};
      for (int position = positions.begin; position < positions.end; ++position) {
        plan.readouts.push_back({plan.num_rows(), tokens.at(position + 1), kNumTop});
        plan.tokens.push_back(tokens[position]);
      }
      ASSERT_OK(rank.Launch(plan));
      ASSERT_OK_AND_ASSIGN(const auto results, rank.Wait());
      for (int row = 0; row < plan.num_rows(); ++row) {
        visit(positions.begin + row, plan.readouts[row], results[row]);
      }
    }
    ASSERT_OK(rank.DismissFollowers());
  });
}

RecordedLogits Compare(const fs::path& folder, const fs::path& reference,
                       const EngineOptions& options, int num_ranks) {
  RecordedLogits recorded(reference);
  Score(folder, options, num_ranks, recorded.tokens(),
        std::bind_front(&RecordedLogits::Compare, &recorded));
  return recorded;
}

class Packed : public testing::TestWithParam<std::string> {
 protected:
  static RecordedLogits Run(Precision precision, int num_ranks) {
    const fs::path folder = Fixture("quantized") / GetParam();
    return Compare(folder, folder, {.precision = precision}, num_ranks);
  }
};

TEST_P(Packed, InFloat32MatchesTransformersOnOneToThreeRanks) {
  for (const int num_ranks : {1, 2, 3}) {
    EXPECT_LE(Run(Precision::kFloat32, num_ranks).ours().largest(), kFloat32Tolerance) << num_ranks;
  }
}

// A GPU rounds as transformers does in bf16. A CPU rounds a matmul's input to 8 bits in groups of
// 32, which for normal values is three times the error of bf16.
TEST_P(Packed, WithTheFastKernelsIsOffByTheirRoundingAlone) {
  const RecordedLogits recorded = Run(Precision::kAuto, 2);
  EXPECT_LE(recorded.ours().mean(),
            (kDevice == Device::kCpu ? 3 : 1) * recorded.theirs_in_bfloat16().mean());
}

INSTANTIATE_TEST_SUITE_P(Format, Packed, testing::ValuesIn(QuantizedModels()),
                         [](const auto& test) { return test.param; });

// These models' widths and heads are no multiples of any group, so every cut falls inside one.
void ExpectTheSameOnAnyNumberOfRanks(const char* model, const QuantizationWord& word) {
  const fs::path folder = Fixture("models") / model;
  const std::vector<TokenId> tokens = RecordedLogits(folder).tokens();
  const auto logprobs = [&](int num_ranks) {
    std::vector<float> found;
    Score(
        folder,
        {.precision = Precision::kFloat32, .quantization = &word, .head_quantization = word.codes},
        num_ranks, tokens, [&](int, const Readout&, const ReadoutResult& result) {
          found.push_back(result.chosen.logprob);
        });
    return found;
  };
  const std::vector<float> on_one = logprobs(1);
  for (const int num_ranks : {2, std::min(5, ReadModelConfig(folder)->num_heads)}) {
    EXPECT_THAT(logprobs(num_ranks),
                testing::Pointwise(testing::FloatNear(kFloat32Tolerance), on_one));
  }
}

class OnLoad : public testing::TestWithParam<QuantizationWord> {};

TEST_P(OnLoad, GivesTheSameModelOnAnyNumberOfRanks) {
  ExpectTheSameOnAnyNumberOfRanks("llama_bias", GetParam());
}

INSTANTIATE_TEST_SUITE_P(Format, OnLoad,
                         testing::ValuesIn(OnLoadWords().begin(), OnLoadWords().end()),
                         [](const auto& test) { return test.param.word; });

TEST(OnLoadOfOtherShapes, GivesTheSameModelOnAnyNumberOfRanks) {
  const auto word = [](Codes codes) {
    return *std::ranges::find(OnLoadWords(), codes, &QuantizationWord::codes);
  };
  ExpectTheSameOnAnyNumberOfRanks("gpt2", word(Codes::kInt4));
  ExpectTheSameOnAnyNumberOfRanks("opt_post_norm", word(Codes::kInt8));
}

TEST(OnLoadAsBitsAndBytes, MatchesTransformersOnItsCheckpoint) {
  for (const QuantizationWord& word : OnLoadWords().last(2)) {
    const EngineOptions options = {
        .precision = Precision::kFloat32, .quantization = &word, .head_quantization = Codes::kNone};
    const fs::path packed = Fixture("quantized") / absl::StrCat("bnb_", word.word);
    EXPECT_LE(Compare(Fixture("quantized_sources/bnb"), packed, options, 2).ours().largest(),
              kFloat32Tolerance);
  }
}

}  // namespace
}  // namespace lockstep
