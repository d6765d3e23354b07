#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;
using enum Codes;

ModelConfig Config(const std::string& path) { return ReadModelConfig(Fixture(path)).value(); }

const QuantizationWord* Word(std::span<const QuantizationWord> words, absl::string_view text) {
  return &*std::ranges::find(words, text, &QuantizationWord::word);
}
EngineOptions VllmFlag(absl::string_view text) {
  return {.quantization = Word(QuantizationWords(), text)};
}
EngineOptions TgiFlag(absl::string_view text) { return {.quantize = Word(QuantizeWords(), text)}; }

TEST(ChooseFormats, KeepsEachFlagsOwnMeaningOfBitsAndBytes) {
  const auto formats = [](const EngineOptions& options) {
    return DescribeFormats(ChooseFormats(Config("configs/llama-3.1-8b"), options).value());
  };
  EXPECT_EQ(formats({}), "");
  EXPECT_EQ(formats(VllmFlag("bitsandbytes")),
            "nf4 in groups of 64; the output head in int8 in groups of 64");
  EXPECT_EQ(formats(TgiFlag("bitsandbytes")),
            "int8 by row; the output head in int8 in groups of 64");
  EXPECT_EQ(formats(TgiFlag("bitsandbytes-fp4")), formats(VllmFlag("fp4")));
  EngineOptions float_head = VllmFlag("int4");
  float_head.head_quantization = kNone;
  EXPECT_EQ(formats(float_head),
            "int4 in groups of 32 with zero points; the output head in floats");
}

TEST(ChooseFormats, RefusesAFlagThatContradictsTheCheckpoint) {
  const ModelConfig awq = Config("configs/codellama-13b-awq");
  for (const EngineOptions& options :
       {VllmFlag("awq"), VllmFlag("awq_marlin"), VllmFlag("int4"), TgiFlag("awq")}) {
    EXPECT_EQ(ChooseFormats(awq, options).value().formats, awq.formats);
  }
  EXPECT_THAT(ChooseFormats(awq, VllmFlag("gptq")),
              FailsWith(kInvalidArgument, "--quantization gptq contradicts"));
  EXPECT_THAT(ChooseFormats(awq, TgiFlag("eetq")),
              FailsWith(kInvalidArgument, "--quantize eetq contradicts"));
  EXPECT_THAT(ChooseFormats(Config("quantized/bnb_nf4"), TgiFlag("bitsandbytes")),
              FailsWith(kInvalidArgument, "nf4"));
  EXPECT_OK(ChooseFormats(Config("quantized/bnb_int8"), VllmFlag("bitsandbytes")));

  const ModelConfig floats = Config("configs/llama-3.1-8b");
  EXPECT_THAT(ChooseFormats(floats, VllmFlag("awq")),
              FailsWith(kInvalidArgument, "int8, fp8, int4, nf4 or fp4"));
  EngineOptions both = VllmFlag("fp8");
  both.quantize = TgiFlag("eetq").quantize;
  EXPECT_THAT(ChooseFormats(floats, both), FailsWith(kInvalidArgument, "give only one"));
}

TEST(QuantizedPlan, MatricesTakeAtMost52And29PercentOnAnyNumberOfRanks) {
  ModelConfig smollm2 = Config("configs/llama-3.2-1b");  // Its widths are no multiples of 128.
  smollm2.hidden_size = 576;
  smollm2.ffn_size = 1536;
  smollm2.num_heads = 9;
  smollm2.num_kv_heads = 3;
  for (const ModelConfig& config : {smollm2, Config("configs/gemma-3-27b-it")}) {
    for (const QuantizationWord& word : OnLoadWords()) {
      for (const int num_ranks : {1, 2, 3, 7}) {
        const EngineOptions options = {.quantization = &word, .head_quantization = kNone};
        ASSERT_OK_AND_ASSIGN(
            const JobPlan job,
            PlanJob(config, options, std::vector<RankResources>(num_ranks, {int64_t{1} << 37, 1})));
        for (const RankPlan& rank : job.ranks) {
          const Shard& shard = rank.shard;
          const int width = 2 * config.head_dim * (shard.heads.size() + shard.kv_heads.size()) +
                            3 * shard.ffn.size();
          const double in_bf16 = 2.0 * config.num_layers() * config.hidden_size * width;
          const double saved = rank.ledger.unquantized_weights_bytes - rank.ledger.weights_bytes;
          EXPECT_LE(1 - saved / in_bf16, Quantization{word.codes}.bits() == 8 ? 0.52 : 0.29)
              << word.word << " on " << num_ranks;
        }
      }
    }
  }
}

TEST(MatrixCut, GivesEachColumnOnePlaceInAGroupWithItsOwnScale) {
  ModelConfig config = Config("configs/llama-3.1-8b");
  config.ffn_size = 330;
  for (const int group_size : {0, 8, 32, 40, 96, 128, 512}) {
    const Quantization source = {kInt4, true, DType::kFloat16, group_size};
    config.set_format(Role::kDown, 0, {source});
    for (const Range columns :
         {Range{0, 330}, {0, 20}, {24, 72}, {64, 330}, {128, 256}, {100, 129}, {192, 320}}) {
      SCOPED_TRACE(absl::StrCat(group_size, ": ", columns.begin, "-", columns.end));
      const MatrixCut cut(config, {.ffn = columns}, {Role::kDown});
      ASSERT_EQ(cut.width() % kPadding, 0);
      ASSERT_EQ(cut.quantization().group_size % kPadding, 0);
      int next = columns.begin;
      for (int column = 0; column < cut.width(); ++column) {
        const int group = cut.SourceGroup(cut.quantization().GroupOf(column));
        ASSERT_TRUE(source.GroupsOf(columns).contains(group));
        if (cut.SourceColumn(column) == MatrixCut::kPaddingColumn) continue;
        ASSERT_EQ(group, source.GroupOf(next));
        ASSERT_TRUE(cut.moves_columns() || column == next - columns.begin);
        ASSERT_EQ(cut.SourceColumn(column), next++);
      }
      EXPECT_EQ(next, columns.end);
    }
  }
}

// 108 groups over eight ranks, which servers that cut evenly refuse.
TEST(QuantizedPlan, CutsTheMlpOnWholeGroups) {
  ASSERT_OK_AND_ASSIGN(const auto shards, CutModel(Config("configs/codellama-13b-awq"), 8));
  for (const Shard& shard : shards) {
    EXPECT_THAT(shard.ffn.size(), testing::AnyOf(13 * 128, 14 * 128));
  }
}

}  // namespace
}  // namespace lockstep
