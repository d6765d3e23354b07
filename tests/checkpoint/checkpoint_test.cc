#include "worker/checkpoint/checkpoint.h"

#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <utility>

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <glog/logging.h>

#include "tests/checkpoint/model_copy.h"
#include "tests/checkpoint/support.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"
#include "worker/checkpoint/generation_config.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

constexpr char kEmbeddingName[] = "model.embed_tokens.weight";
constexpr char kHeadName[] = "lm_head.weight";

std::string ReadSlice(const Checkpoint& checkpoint, TensorId tensor, Range rows, Range columns) {
  std::string bytes(rows.size() * columns.size() * ElementBytes(checkpoint.dtype(tensor)), '\0');
  bytes += "guard";
  EXPECT_OK(checkpoint.Read(tensor, rows, columns, reinterpret_cast<std::byte*>(bytes.data())));
  EXPECT_TRUE(bytes.ends_with("guard"));
  return bytes.substr(0, bytes.size() - std::strlen("guard"));
}

std::string ReadWhole(const Checkpoint& checkpoint, const ModelConfig& config, TensorId tensor) {
  const TensorShape shape = ShapeOf(config, tensor);
  return ReadSlice(checkpoint, tensor, {0, shape.rows}, {0, shape.columns});
}

std::vector<float> ToFloats(const std::string& bytes, DType dtype) {
  std::vector<float> values(bytes.size() / ElementBytes(dtype));
  if (dtype == DType::kFloat32) {
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, &bytes[2 * i], 2);
    values[i] = dtype == DType::kBFloat16 ? BFloat16ToFloat(bits) : Float16ToFloat(bits);
  }
  return values;
}

void ExpectSlicesMatchTheWhole(const Checkpoint& checkpoint, const ModelConfig& config) {
  std::mt19937 random(1);
  const auto random_range = [&](int extent) -> Range {
    if (random() % 4 == 0) return {0, extent};
    const int begin = random() % extent;
    return {begin, begin + static_cast<int>(random() % (extent - begin + 1))};
  };
  for (const TensorId tensor : ListTensors(config)) {
    const TensorShape shape = ShapeOf(config, tensor);
    const int element_bytes = ElementBytes(checkpoint.dtype(tensor));
    const std::string whole = ReadWhole(checkpoint, config, tensor);
    for (int trial = 0; trial < 6; ++trial) {
      const Range rows = random_range(shape.rows);
      const Range columns = random_range(shape.columns);
      std::string expected;
      for (size_t row = rows.begin; rows.contains(row); ++row) {
        expected += whole.substr((row * shape.columns + columns.begin) * element_bytes,
                                 columns.size() * element_bytes);
      }
      ASSERT_TRUE(ReadSlice(checkpoint, tensor, rows, columns) == expected)
          << config.Find(tensor.role)->name;
    }
  }
}

void ExpectSameAsFixture(const ModelCopy& copy, const std::string& name) {
  ASSERT_OK_AND_ASSIGN(const auto original, OpenCheckpoint(Fixture("models") / name, copy.config));
  ASSERT_OK_AND_ASSIGN(const auto edited, copy.Open());
  for (const TensorId tensor : ListTensors(copy.config)) {
    EXPECT_TRUE(ReadWhole(*edited, copy.config, tensor) ==
                ReadWhole(*original, copy.config, tensor))
        << copy.config.Find(tensor.role)->name;
  }
}

class FixtureModelTest : public testing::TestWithParam<std::string> {};

TEST_P(FixtureModelTest, ReadsEachStoredTensorOfTheDecoderOnce) {
  const ModelCopy model(GetParam());
  std::multiset<std::string> stored;
  for (const auto& [name, tensor] : model.tensors) {
    if (!name.starts_with("vision") && !name.starts_with("multi_modal"))
      stored.insert(tensor.bytes);
  }
  ASSERT_OK_AND_ASSIGN(const auto checkpoint,
                       OpenCheckpoint(Fixture("models") / GetParam(), model.config));
  std::multiset<std::string> read;
  for (const TensorId tensor : ListTensors(model.config)) {
    EXPECT_EQ(checkpoint->dtype(tensor), model.config.dtype);
    read.insert(ReadWhole(*checkpoint, model.config, tensor));
  }
  EXPECT_TRUE(read == stored);
  ExpectSlicesMatchTheWhole(*checkpoint, model.config);
}

TEST_P(FixtureModelTest, ComesWithItsReference) {
  const fs::path folder = Fixture("models") / GetParam();
  ASSERT_OK_AND_ASSIGN(const auto file, SafetensorsFile::Open(folder / "reference.safetensors"));
  EXPECT_EQ(
      ReadTensor<float>(file, "logits").value().size(),
      ReadTensor<int32_t>(file, "token_ids").value().size() * ReadModelConfig(folder)->vocab_size);
  EXPECT_THAT(ReadGenerationConfig(folder)->eos_token_ids, ElementsAre(2, 4));
}

INSTANTIATE_TEST_SUITE_P(, FixtureModelTest,
                         testing::Values("llama2", "llama3", "llama_bias", "smollm2", "mistral",
                                         "qwen2", "qwen3", "gemma3_text", "gemma3", "opt",
                                         "opt_post_norm"),
                         [](const auto& test) { return test.param; });

TEST(CheckpointTest, FindsTensorsByRoleAndLayer) {
  const ModelCopy model("llama_bias");
  ASSERT_OK_AND_ASSIGN(const auto checkpoint, model.Open());
  const std::pair<TensorId, const char*> cases[] = {
      {{Role::kEmbedding}, kEmbeddingName},
      {{Role::kHead}, kHeadName},
      {{Role::kKey, 1}, "model.layers.1.self_attn.k_proj.weight"},
      {{Role::kValue, 2, true}, "model.layers.2.self_attn.v_proj.bias"},
      {{Role::kUp, 0}, "model.layers.0.mlp.up_proj.weight"},
      {{Role::kFfnNorm, 2}, "model.layers.2.post_attention_layernorm.weight"},
  };
  for (const auto& [tensor, name] : cases) {
    EXPECT_TRUE(ReadWhole(*checkpoint, model.config, tensor) == model.tensors.at(name).bytes)
        << name;
  }
}

TEST(CheckpointTest, AcceptsNamesWithoutTheBasePrefixAndIgnoresOthers) {
  ModelCopy model("llama2");
  model.Rename("model.", "");
  model.tensors["layers.0.self_attn.rotary_emb.inv_freq"] = {"I64", {1}, "12345678"};
  ExpectSameAsFixture(model, "llama2");
}

TEST(CheckpointTest, AcceptsOptAndGpt2WithoutTheBasePrefix) {
  ModelCopy opt("opt_post_norm");
  opt.Rename("model.decoder.", "decoder.");
  ExpectSameAsFixture(opt, "opt_post_norm");

  ModelCopy gpt2("gpt2");
  gpt2.Rename("transformer.", "");
  gpt2.tensors["h.0.attn.bias"] = {"BOOL", {1, 1, 1, 1}, "\1"};  // The causal mask.
  ExpectSameAsFixture(gpt2, "gpt2");
}

TEST(CheckpointTest, TransposesAndSeparatesGpt2sMatrices) {
  ModelCopy model("gpt2");
  const int64_t hidden = model.config.hidden_size;
  ModelCopy::Tensor& fused = model.tensors.at("transformer.h.1.attn.c_attn.weight");
  const std::vector<float> stored = ToFloats(fused.bytes, DType::kFloat32);
  ASSERT_OK_AND_ASSIGN(const auto checkpoint, model.Open());
  const std::vector<float> keys =
      ToFloats(ReadWhole(*checkpoint, model.config, {Role::kKey, 1}), DType::kFloat32);
  for (int i = 0; i < hidden * hidden; ++i) {
    ASSERT_EQ(keys[i], stored[i % hidden * 3 * hidden + hidden + i / hidden]);
  }
  ExpectSlicesMatchTheWhole(*checkpoint, model.config);

  std::ranges::reverse(fused.shape);
  EXPECT_THAT(model.Open(), IsRefusedWith("c_attn.weight has shape [150, 50], but config.json "
                                          "calls for [50, 150]"));
}

TEST(CheckpointTest, RefusesAContextLongerThanItsTableOfPositions) {
  ModelCopy model("opt");
  ++model.config.max_positions;
  EXPECT_THAT(model.Open(), IsRefusedWith("embed_positions.weight has shape [386, 48], but "
                                          "config.json calls for [387, 48]"));
}

TEST(CheckpointTest, AcceptsGemmasNewNames) {
  ModelCopy model("gemma3");
  model.Rename("language_model.model.", "model.language_model.");
  ExpectSameAsFixture(model, "gemma3");
}

TEST(CheckpointTest, FindsATiedMatrixUnderEitherName) {
  for (const auto& [name, embedding, head] :
       {std::tuple("smollm2", kEmbeddingName, kHeadName),
        std::tuple("gemma3", "language_model.model.embed_tokens.weight", kHeadName),
        std::tuple("gemma3", "language_model.model.embed_tokens.weight",
                   "language_model.lm_head.weight")}) {
    ModelCopy model(name);
    model.tensors[head] = model.tensors.at(embedding);
    ExpectSameAsFixture(model, name);
    model.tensors.erase(embedding);
    ExpectSameAsFixture(model, name);
    model.tensors.erase(head);
    EXPECT_THAT(model.Open(), IsRefusedWith(absl::StrCat(embedding, " is missing")));
  }
}

TEST(CheckpointTest, ComparesTheTwoCopiesOfATiedMatrixByValue) {
  ModelCopy model("smollm2");
  const ModelCopy::Tensor& embedding = model.tensors.at(kEmbeddingName);
  const std::vector<float> values = ToFloats(embedding.bytes, DType::kBFloat16);
  model.tensors[kHeadName] = {
      "F32", embedding.shape,
      std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float))};
  ExpectSameAsFixture(model, "smollm2");
  model.tensors[kHeadName].bytes.back() ^= 1;
  EXPECT_THAT(model.Open(), IsRefusedWith("row 292 though the model is tied; set "
                                          "tie_word_embeddings to false"));
}

TEST(CheckpointTest, TakesEachDTypeFromTheFile) {
  ModelCopy model("mistral");
  model.tensors.at("model.norm.weight") = {"F32", {32}, std::string(128, '\0')};
  ASSERT_OK_AND_ASSIGN(const auto checkpoint, model.Open());
  EXPECT_EQ(checkpoint->dtype({Role::kFinalNorm}), DType::kFloat32);
  EXPECT_EQ(checkpoint->dtype({Role::kHead}), DType::kBFloat16);
}

TEST(CheckpointTest, NamesEachMissingTensor) {
  ModelCopy model("qwen2");
  for (const auto& [name, tensor] : std::map(model.tensors)) {
    model.tensors.erase(name);
    EXPECT_THAT(model.Open(), IsRefusedWith("tensor " + name + " is missing"));
    model.tensors[name] = tensor;
  }
  model.tensors.erase(kHeadName);
  EXPECT_THAT(model.Open(), IsRefusedWith("set tie_word_embeddings to true"));
}

TEST(CheckpointTest, NamesAMisshapenOrQuantizedTensor) {
  ModelCopy model("mistral");
  ModelCopy::Tensor& down = model.tensors.at("model.layers.1.mlp.down_proj.weight");
  down.shape = {80, 32};
  EXPECT_THAT(model.Open(), IsRefusedWith("layers.1.mlp.down_proj.weight has shape [80, 32], but "
                                          "config.json calls for [32, 80]"));
  down = {"F8_E4M3", {32, 80}, std::string(32 * 80, '\0')};
  EXPECT_THAT(model.Open(), IsRefusedWith("down_proj.weight (F8_E4M3) belongs to a quantized"));
  down = {"F64", {32, 80}, std::string(32 * 80 * 8, '\0')};
  EXPECT_THAT(model.Open(), IsRefusedWith("down_proj.weight is F64; weights must be BF16"));
}

class ShardsTest : public testing::Test {
 protected:
  ShardsTest() { fs::copy(Fixture("models/llama3"), folder_.path()); }

  absl::Status Open() const {
    return OpenCheckpoint(folder_.path(), ReadModelConfig(folder_.path()).value()).status();
  }

  absl::Status OpenWithIndexEdit(absl::string_view from, absl::string_view to) const {
    const std::string index = ReadTextFile(Fixture("models/llama3") / kIndex).value();
    CHECK(absl::StrContains(index, from));
    folder_.Write(kIndex, absl::StrReplaceAll(index, {{from, to}}));
    return Open();
  }

  static constexpr char kIndex[] = "model.safetensors.index.json";
  static constexpr char kShard[] = "model-00002-of-00004.safetensors";
  TempFolder folder_;
};

TEST_F(ShardsTest, FollowsTheIndexAlone) {
  folder_.Write("consolidated.safetensors", "not weights");
  EXPECT_OK(OpenWithIndexEdit(
      "\"weight_map\": {", absl::StrCat(R"("weight_map": {"lm_head.weight": ")", kShard, "\",")));
  EXPECT_THAT(OpenWithIndexEdit("model.norm.weight", "other"),
              IsRefusedWith("model.norm.weight is missing"));
}

TEST_F(ShardsTest, NamesATruncatedOrMissingShard) {
  const fs::path shard = folder_.path() / kShard;
  fs::resize_file(shard, fs::file_size(shard) - 1);
  EXPECT_THAT(Open(), IsRefusedWith(absl::StrCat(kShard, " is not a valid safetensors file")));
  folder_.Write(kShard, "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(Open(), IsRefusedWith(absl::StrCat(kShard, " is a Git LFS pointer")));
  fs::remove(shard);
  EXPECT_THAT(Open(), IsRefusedWith(absl::StrCat(kShard, "\", which is missing")));
}

TEST_F(ShardsTest, RefusesABadIndex) {
  EXPECT_THAT(OpenWithIndexEdit("weight_map", "weights"), IsRefusedWith("with a weight_map"));
  EXPECT_THAT(OpenWithIndexEdit("}", ""), IsRefusedWith("with a weight_map"));
  EXPECT_THAT(OpenWithIndexEdit(absl::StrCat("\"", kShard, "\""), "2"),
              IsRefusedWith("gives no file name for"));
  for (const std::string& name :
       {(folder_.path() / kShard).string(), (".." / folder_.path().filename() / kShard).string(),
        std::string("a\\nb"), std::string()}) {
    EXPECT_THAT(OpenWithIndexEdit(kShard, name), IsRefusedWith("not a file of the model's folder"));
  }
}

TEST_F(ShardsTest, SaysWhyThereAreNoWeights) {
  fs::remove(folder_.path() / kIndex);
  EXPECT_THAT(Open(), IsRefusedWith("but not its index, model.safetensors.index.json"));
  for (const fs::directory_entry& file : fs::directory_iterator(folder_.path())) {
    if (file.path().extension() == ".safetensors") fs::remove(file);
  }
  EXPECT_THAT(Open(), IsRefusedWith("has neither model.safetensors nor"));
  folder_.Write("pytorch_model.bin", "PK");
  EXPECT_THAT(Open(), IsRefusedWith("pytorch_model.bin is not a valid PyTorch file"));
}

class DummyCheckpointTest : public testing::TestWithParam<std::string> {
 protected:
  const ModelConfig config_ = ReadModelConfig(Fixture("models") / GetParam()).value();
  const std::unique_ptr<Checkpoint> dummy_ = DummyCheckpoint(config_);
};

TEST_P(DummyCheckpointTest, AValueDependsOnItsPlaceAlone) {
  ExpectSlicesMatchTheWhole(*dummy_, config_);
  std::set<std::string> distinct;
  for (const TensorId tensor : ListTensors(config_)) {
    const std::string whole = ReadWhole(*dummy_, config_, tensor);
    EXPECT_TRUE(whole == ReadWhole(*DummyCheckpoint(config_), config_, tensor));
    EXPECT_TRUE(distinct.insert(whole).second);
  }
  // Equal rows would make ties among the logits.
  for (int row = 0; row < config_.vocab_size; ++row) {
    const Range columns = {0, config_.embedding_size};
    EXPECT_TRUE(
        distinct.insert(ReadSlice(*dummy_, {Role::kEmbedding}, {row, row + 1}, columns)).second);
  }
}

TEST_P(DummyCheckpointTest, KeepsActivationsNearOne) {
  for (const TensorId tensor : ListTensors(config_)) {
    const TensorSpec& spec = *config_.Find(tensor.role);
    SCOPED_TRACE(spec.name);
    const std::vector<float> values = ToFloats(ReadWhole(*dummy_, config_, tensor), config_.dtype);
    if (tensor.bias || spec.rows == Axis::kOne) {
      const float neutral = tensor.bias ? 0 : 1 - config_.norm_weight_offset;
      for (const float value : values) ASSERT_NEAR(value, neutral, 0.1);
      continue;
    }
    double sum = 0;
    double squares = 0;
    for (const double value : values) {
      sum += value;
      squares += value * value;
    }
    EXPECT_NEAR(squares / config_.Extent(spec.rows), 1, 0.2);  // The gain in variance.
    EXPECT_LE(std::abs(sum), 5 * std::sqrt(squares));          // Five standard errors.
  }
}

// fp16, fp32 with biases, bf16 with norms that add one, and LayerNorms.
INSTANTIATE_TEST_SUITE_P(, DummyCheckpointTest,
                         testing::Values("llama2", "llama_bias", "gemma3", "opt_post_norm"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace lockstep
