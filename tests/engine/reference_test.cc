// Every logit of the tiny models against those that scripts/record_fixtures.py took from
// transformers in fp32.

#include <cstdlib>
#include <cstring>

#include <absl/strings/str_replace.h>

#include "kernels/cpu/kernels.h"
#include "tests/engine/recorded_logits.h"
#include "tests/engine/test_job.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Feeds the tokens as two chunks and then one by one, and scores the whole vocabulary at each.
void ScoreEverything(Rank& rank, RecordedLogits& recorded) {
  const std::vector<TokenId>& tokens = recorded.tokens();
  const JobPlan& job = rank.job();
  StepPlan plan;
  for (int begin = 0; begin < std::ssize(tokens); begin += plan.num_rows(), ++plan.number) {
    const int end = begin + (plan.number < 2 ? 37 : 1);
    plan.Clear();
    plan.chunks = {{0, {begin, end}}};
    plan.tokens.assign(tokens.begin() + begin, tokens.begin() + end);
    if (begin == 0) plan.pages = PagesForSlots(job, 1, std::ssize(tokens));
    for (int row = 0; row < plan.num_rows(); ++row) {
      for (TokenId id = 0; id < job.config.vocab_size; ++id) plan.readouts.push_back({row, id, 0});
    }
    ASSERT_OK(rank.Launch(plan));
    const auto results = rank.Wait();
    for (size_t i = 0; i < plan.readouts.size(); ++i) {
      recorded.Compare(begin + plan.readouts[i].row, plan.readouts[i], (*results)[i]);
    }
  }
  EXPECT_OK(rank.DismissFollowers());
}

RecordedLogits CompareWithReference(const fs::path& folder, int num_ranks,
                                    Precision precision = Precision::kFloat32,
                                    KvDType kv_dtype = KvDType::kAuto) {
  RecordedLogits recorded(folder);
  const EngineOptions options = {.precision = precision,
                                 .kv_cache_dtype = kv_dtype,
                                 .threads = 1,
                                 .max_num_seqs = 1,
                                 .max_num_batched_tokens = 48};
  WithRanks(folder, options, num_ranks, [&](Rank& rank) { ScoreEverything(rank, recorded); });
  return recorded;
}

class Reference : public testing::TestWithParam<std::string> {
 protected:
  static fs::path folder() { return Fixture("models") / GetParam(); }
};

TEST_P(Reference, MatchesOnOneToFourRanksAndOnOneForEachHead) {
  for (const int num_ranks : {1, 2, 3, 4, ReadModelConfig(folder())->num_heads}) {
    EXPECT_LE(CompareWithReference(folder(), num_ranks).ours().largest(), kFloat32Tolerance)
        << num_ranks;
  }
}

TEST_P(Reference, MatchesOnEveryInstructionSet) {
  for (const CpuKernels* kernels : SupportedCpuKernels()) {
    if (kernels->rounds_inputs) continue;  // Those are not for fp32; the next test runs them.
    setenv("LOCKSTEP_CPU_KERNELS", kernels->name, /*overwrite=*/1);
    EXPECT_LE(CompareWithReference(folder(), 2).ours().largest(), kFloat32Tolerance)
        << kernels->name;
  }
  unsetenv("LOCKSTEP_CPU_KERNELS");
}

TEST_P(Reference, InBFloat16IsAsCloseAsTransformers) {
  for (const Precision precision : {Precision::kAuto, Precision::kBFloat16}) {
    const RecordedLogits recorded = CompareWithReference(folder(), 2, precision);
    EXPECT_LE(recorded.ours().mean(), recorded.theirs_in_bfloat16().mean());
  }
}

INSTANTIATE_TEST_SUITE_P(Family, Reference, testing::ValuesIn(TinyModels()),
                         [](const auto& test) { return test.param; });

class QuantizedKv : public Reference {};

// transformers in bf16 rounds its cache and all else, so it bounds what rounding a cache does.
TEST_P(QuantizedKv, IsAsCloseAsItsRoundingAllows) {
  for (const KvDType dtype : {KvDType::kInt8, KvDType::kFp8}) {
    const RecordedLogits recorded = CompareWithReference(folder(), 2, Precision::kFloat32, dtype);
    EXPECT_GT(recorded.ours().mean(), kFloat32Tolerance);
    EXPECT_LE(recorded.ours().mean(),
              TimesCoarserThanBFloat16(dtype) * recorded.theirs_in_bfloat16().mean());
  }
}

// Sliding windows with normed keys and with biased ones, a head size that is no power of two, and
// keys that do not turn.
INSTANTIATE_TEST_SUITE_P(Family, QuantizedKv,
                         testing::Values("gemma3_text", "qwen2", "llama_bias", "opt"),
                         [](const auto& test) { return test.param; });

// The tolerance is tight: each of these small faults is far outside it.
class Fault : public testing::Test {
 protected:
  void Copy(const std::string& model) { fs::copy(Fixture("models") / model, copy_.path()); }

  void EditConfig(absl::string_view from, absl::string_view to) {
    std::string config = *ReadTextFile(copy_.path() / "config.json");
    ASSERT_GT(absl::StrReplaceAll({{from, to}}, &config), 0) << from;
    copy_.Write("config.json", config);
  }

  void ZeroTensor(absl::string_view name) {
    const fs::path path = copy_.path() / "model.safetensors";
    ASSERT_OK_AND_ASSIGN(const SafetensorsFile file, SafetensorsFile::Open(path));
    const StoredTensor* tensor = file.Find(name);
    ASSERT_NE(tensor, nullptr) << name;
    std::string bytes = *ReadTextFile(path);
    std::memset(&bytes[tensor->file_offset], 0, tensor->num_bytes);
    copy_.Write(path, bytes);
  }

  double Error() const { return CompareWithReference(copy_.path(), 2).ours().largest(); }

  TempFolder copy_;
};

TEST_F(Fault, WrongRopeBase) {
  Copy("smollm2");
  EditConfig("\"rope_theta\": 100000", "\"rope_theta\": 101000");
  EXPECT_GT(Error(), 20 * kFloat32Tolerance);
}

TEST_F(Fault, DroppedBias) {
  Copy("qwen2");
  ZeroTensor("model.layers.1.self_attn.k_proj.bias");
  EXPECT_GT(Error(), 20 * kFloat32Tolerance);
}

TEST_F(Fault, WindowOneKeyTooLong) {
  Copy("mistral");
  const int window = ReadModelConfig(copy_.path())->window;
  EditConfig(absl::StrCat("\"sliding_window\": ", window),
             absl::StrCat("\"sliding_window\": ", window + 1));
  EXPECT_GT(Error(), 20 * kFloat32Tolerance);
}

}  // namespace
}  // namespace lockstep
