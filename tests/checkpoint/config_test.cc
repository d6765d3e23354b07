#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "tests/checkpoint/support.h"
#include "tests/support/files.h"
#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/checkpoint/generation_config.h"
#include "worker/checkpoint/model_config.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::IsEmpty;
using ::testing::Optional;
using ::testing::Pointwise;

absl::StatusOr<ModelConfig> ReadText(absl::string_view text) {
  static const TempFolder folder;  // Making one for each of a thousand configs is slow.
  const std::filesystem::path file = folder.Write("config.json", text);
  absl::StatusOr<ModelConfig> config = ReadModelConfig(folder.path());
  std::filesystem::remove(file);
  return config;
}

absl::StatusOr<ModelConfig> Read(absl::string_view model_type, absl::string_view members) {
  return ReadText(absl::StrCat(R"({"model_type": ")", model_type, "\", ", members, "}"));
}

int64_t CountParameters(const ModelConfig& model) {
  int64_t count = 0;
  for (const TensorSpec& spec : model.tensors) {
    const int64_t weights = int64_t{model.Extent(spec.rows)} * model.Extent(spec.columns);
    const int biases = spec.has_bias ? model.Extent(spec.outputs()) : 0;
    count += (weights + biases) * (spec.in_each_layer() ? model.num_layers() : 1);
  }
  return count;
}

// The configs that resolved.jsonl describes, by name.
Json FixtureConfigs() {
  Json configs = ReadJsonObject(Fixture("configs/variants.json")).value();
  for (const auto& entry : std::filesystem::directory_iterator(Fixture("configs"))) {
    if (!entry.is_directory()) continue;
    configs[entry.path().filename()] = ReadJsonObject(entry.path() / "config.json").value();
  }
  return configs;
}

TEST(ModelConfigTest, ResolvesConfigsAsTransformersDoes) {
  const Json configs = FixtureConfigs();
  const std::string text = ReadTextFile(Fixture("configs/resolved.jsonl")).value();
  const std::vector<std::string> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  ASSERT_EQ(lines.size(), configs.size());
  for (const std::string& line : lines) {
    const Json expected = ParseJson(line, "resolved.jsonl").value();
    const std::string name = expected["name"];
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const ModelConfig model, ReadText(ToJsonLine(configs[name])));
    EXPECT_EQ(CountParameters(model), expected["parameters"].get<int64_t>());
    EXPECT_EQ(model.num_heads, expected["num_heads"].get<int>());
    EXPECT_EQ(model.num_kv_heads, expected["num_kv_heads"].get<int>());
    EXPECT_EQ(model.head_dim, expected["head_dim"].get<int>());
    EXPECT_EQ(model.ScoreScale(model.num_layers() - 1), expected["score_scale"].get<float>());
    EXPECT_EQ(model.norm_epsilon, expected["norm_epsilon"].get<float>());
    EXPECT_EQ(model.embedding_scale, expected["embedding_scale"].get<float>());
    EXPECT_EQ(model.logit_cap, expected["logit_cap"].get<float>());

    std::vector<int> windows;
    for (const LayerKind kind : model.layers) {
      windows.push_back(kind == LayerKind::kSliding ? model.window : 0);
    }
    EXPECT_EQ(windows, expected["windows"].get<std::vector<int>>());

    // Families other than Gemma have one RoPE for both kinds of layer.
    for (const int kind : {0, 1}) {
      const Json& rope = kind == 0 ? expected["rope"].front() : expected["rope"].back();
      EXPECT_EQ(model.rope[kind].scale, rope["scale"].get<float>());
      EXPECT_THAT(model.rope[kind].frequencies,
                  Pointwise(FloatEq(), rope["frequencies"].get<std::vector<float>>()));
    }
  }
}

TEST(ModelConfigTest, CountsThePublishedParameters) {
  const Json configs = FixtureConfigs();
  for (const auto& [name, parameters] :
       {std::pair("gemma-3-27b-it", 27'009'346'304), std::pair("llama-3.1-8b", 8'030'261'248),
        std::pair("codellama-13b-awq", 13'016'028'160), std::pair("opt defaults", 125'239'296L)}) {
    EXPECT_EQ(CountParameters(ReadText(ToJsonLine(configs[name])).value()), parameters) << name;
  }

  const struct {
    const char* model_type;
    int layers, hidden, heads, kv_heads, ffn, vocab;
    bool tied;
    int64_t parameters;
  } models[] = {
      {"gemma3_text", 18, 640, 4, 1, 2048, 262144, true, 268'098'176},
      {"gemma3_text", 26, 1152, 4, 1, 6912, 262144, true, 999'885'952},
      {"gemma3_text", 34, 2560, 8, 4, 10240, 262208, true, 3'880'263'168},
      {"gemma3_text", 48, 3840, 16, 8, 15360, 262208, true, 11'766'034'176},
      {"llama", 80, 8192, 64, 8, 28672, 128256, false, 70'553'706'496},
      {"llama", 30, 576, 9, 3, 1536, 49152, true, 134'515'008},
      {"mistral", 32, 4096, 32, 8, 14336, 32000, false, 7'241'732'096},
      {"qwen2", 24, 896, 14, 2, 4864, 151936, true, 494'032'768},
      {"qwen3", 28, 1024, 16, 8, 3072, 151936, true, 596'049'920},
  };
  for (const auto& model : models) {
    const Json config = {{"model_type", model.model_type},
                         {"num_hidden_layers", model.layers},
                         {"hidden_size", model.hidden},
                         {"num_attention_heads", model.heads},
                         {"num_key_value_heads", model.kv_heads},
                         {"intermediate_size", model.ffn},
                         {"vocab_size", model.vocab},
                         {"tie_word_embeddings", model.tied}};
    EXPECT_EQ(CountParameters(ReadText(ToJsonLine(config)).value()), model.parameters);
  }
}

TEST(ModelConfigTest, DerivesTheContextFromTheRopeScaling) {
  const Json configs = FixtureConfigs();
  const std::pair<const char*, int> cases[] = {
      {"llama defaults", 2048},
      {"dynamic", 2048},
      {"linear by its oldest key", 5120},
      {"yarn as Qwen recommends", 131072},
      {"yarn untruncated", 131072},
      {"yarn with its own attention factor", 6144},
      {"llama-3.1-8b", 131072},
      {"gemma-3-27b-it", 131072},
      {"opt defaults", 2048},
      {"gpt2 with keys that it ignores", 1024},
  };
  for (const auto& [name, context] : cases) {
    EXPECT_EQ(ReadText(ToJsonLine(configs[name])).value().max_positions, context) << name;
  }
}

TEST(ModelConfigTest, ScalingAddedToANewConfigKeepsItsBase) {
  ASSERT_OK_AND_ASSIGN(const ModelConfig model, Read("llama", R"(
      "head_dim": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 64},
      "rope_scaling": {"type": "linear", "factor": 2})"));
  EXPECT_THAT(model.rope[0].frequencies, ElementsAre(0.5, 0.0625));
}

TEST(ModelConfigTest, ReadsWhatSetsGemmaApart) {
  ASSERT_OK_AND_ASSIGN(const ModelConfig gemma, ReadModelConfig(Fixture("configs/gemma-3-27b-it")));
  EXPECT_EQ(gemma.family, "gemma3");
  EXPECT_EQ(gemma.activation, Activation::kGeluTanh);
  EXPECT_EQ(gemma.norm_weight_offset, 1);
  EXPECT_EQ(gemma.Find(Role::kHead), nullptr);
  EXPECT_EQ(gemma.Find(Role::kPostAttentionNorm)->name, "post_attention_layernorm");

  ASSERT_OK_AND_ASSIGN(const ModelConfig llama, ReadModelConfig(Fixture("configs/llama-3.1-8b")));
  EXPECT_EQ(llama.activation, Activation::kSilu);
  EXPECT_EQ(llama.norm_weight_offset, 0);
  EXPECT_EQ(llama.Find(Role::kPostAttentionNorm), nullptr);
  EXPECT_EQ(llama.Find(Role::kFfnNorm)->name, "post_attention_layernorm");

  EXPECT_THAT(
      Read("gemma3_text", R"("num_hidden_layers": 2, "_sliding_window_pattern": 2)")->layers,
      ElementsAre(LayerKind::kSliding, LayerKind::kFull));
}

TEST(ModelConfigTest, ReadsTheDType) {
  EXPECT_EQ(Read("llama", R"("torch_dtype": "float16")")->dtype, DType::kFloat16);
  EXPECT_EQ(Read("llama", R"("torch_dtype": "float16", "dtype": "float32")")->dtype,
            DType::kFloat32);
  EXPECT_EQ(Read("llama", R"("torch_dtype": null)")->dtype, DType::kBFloat16);
  EXPECT_EQ(Read("gpt2", R"("n_layer": 12)")->dtype, DType::kFloat32);
  EXPECT_EQ(Read("gemma3", R"("text_config": {"dtype": "float32"})")->dtype, DType::kFloat32);
}

TEST(ModelConfigTest, ReadsAFileAsEditorsSaveIt) {
  ASSERT_OK_AND_ASSIGN(
      const ModelConfig model,
      ReadText("\xEF\xBB\xBF{\r\n\"model_type\": \"llama\",\r\n\r\n"
               "\"vocab_size\": 300.0, \"x\": {\"__float__\": \"Infinity\"}}\r\n"));
  EXPECT_EQ(model.vocab_size, 300);
}

TEST(ModelConfigTest, RefusesBadValuesByName) {
  const struct {
    const char* model_type;
    const char* members;
    const char* message;
  } cases[] = {
      {"mamba", R"("architectures": ["MambaForCausalLM"])",
       R"("mamba" ("MambaForCausalLM") is not a supported architecture; these are: llama ()"},
      {"llama", R"("architectures": ["LlamaForSequenceClassification"])",
       R"("LlamaForSequenceClassification") is not a supported architecture)"},
      {"a\\nb", R"("x": 0)", "gemma3 (Gemma3ForConditionalGeneration)"},
      {"llama", R"("hidden_act": "relu2")", R"(hidden_act "relu2" is not supported)"},
      {"gemma3_text", R"("hidden_activation": "mish")", R"(hidden_activation "mish" is not)"},
      {"llama", R"("dtype": "int8")", R"(dtype "int8" is not supported; these are: bfloat16)"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "marks an encoder"},

      {"llama", R"("hidden_size": 0)", "hidden_size must be an integer from 1 to 131072, not 0"},
      {"llama", R"("hidden_size": null)", "hidden_size needs a value"},
      {"llama", R"("vocab_size": 4294967596)", "vocab_size must be an integer"},
      {"llama", R"("vocab_size": "32000")", R"(not "32000")"},
      {"llama", R"("intermediate_size": 100.5)", "not 100.5"},
      {"llama", R"("num_hidden_layers": 1e30)", "num_hidden_layers must be an integer"},
      {"llama", R"("num_key_value_heads": 5)", "5 does not divide num_attention_heads 32"},
      {"llama", R"("head_dim": 63)", "head_dim must be even"},
      {"llama", R"("hidden_size": 16)", "hidden_size / num_attention_heads must be even"},
      {"llama", R"("rms_norm_eps": -1)", "rms_norm_eps must be a number from 0 to 1, not -1"},
      {"llama", R"("mlp_bias": "no")", "mlp_bias must be true or false"},
      {"gemma3", R"("text_config": [])", "text_config must be an object, not an array"},
      {"gemma3", R"("text_config": {"num_attention_heads": -8})",
       "text_config.num_attention_heads"},

      {"gpt2", R"("n_embd": 12)", "n_embd / n_head must be even"},
      {"gpt2", R"("n_inner": 0)", "n_inner must be an integer"},
      {"gpt2", R"("n_positions": null)", "n_positions needs a value"},
      {"gpt2", R"("architectures": ["GPT2ForSequenceClassification"])", "not a supported"},
      {"opt", R"("ffn_dim": null)", "ffn_dim needs a value"},
      {"opt", R"("layer_norm_elementwise_affine": false)", "only norms with weights"},

      {"mistral", R"("sliding_window": 0)", "sliding_window must be an integer"},
      {"gemma3_text", R"("sliding_window": null)", "sliding_window needs a value"},
      {"gemma3_text", R"("sliding_window_pattern": 0)", "sliding_window_pattern must be"},
      {"qwen3", R"("layer_types": ["full_attention"])", "1 layers, but num_hidden_layers is 32"},
      {"qwen3", R"("layer_types": ["linear_attention"])", R"("linear_attention" is not supported)"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "use_sliding_window is not true"},

      {"llama", R"("rope_scaling": {"type": "longrope"})",
       R"(rope_scaling.type "longrope" is not)"},
      {"llama", R"("rope_scaling": {"factor": 4})", "rope_scaling.rope_type needs a value"},
      {"llama", R"("rope_parameters": {"rope_type": "linear"})", "rope_parameters.factor needs"},
      {"llama", R"("rope_scaling": {"type": "yarn", "factor": 0})", "rope_scaling.factor must be"},
      {"llama",
       R"("rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4,
                           "high_freq_factor": 1})",
       "high_freq_factor must be a number from 4"},
      {"llama", R"("rope_theta": 0)", "rope_theta must be a number"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor other than 1"},
      {"qwen3", R"("rope_parameters": {"sliding_attention": {"rope_theta": 100}})",
       "rope_parameters.sliding_attention is not supported for qwen3"},
  };
  for (const auto& [model_type, members, message] : cases) {
    EXPECT_THAT(Read(model_type, members), IsRefusedWith(message)) << members;
  }
}

TEST(ModelConfigTest, RefusesBadFiles) {
  EXPECT_THAT(ReadModelConfig(TempFolder().path()), IsRefusedWith("config.json"));
  EXPECT_THAT(ReadText("{\"model_type\": \n"), IsRefusedWith("config.json is not valid JSON"));
  EXPECT_THAT(ReadText("{}"),
              IsRefusedWith("config.json: model_type needs a value, one of: llama"));
}

TEST(ModelConfigTest, AMutatedConfigIsRefusedOrConsistent) {
  const Json configs = FixtureConfigs();
  const Json values = ParseJson(R"([null, true, 0, 1, 2, -1, 7, 0.001, 1024, 1e6, 2147483648, 1e300,
                                    "", "yarn", "llama3", "gemma3", [], [1], {}, {"a": 1}])",
                                "values")
                          .value();
  int num_accepted = 0;
  for (int seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    Json config = *std::next(configs.begin(), random() % configs.size());
    Json* target = &config;
    do {
      target = &*std::next(target->begin(), random() % target->size());
    } while (target->is_structured() && random() % 8 != 0);
    *target = values[random() % values.size()];
    SCOPED_TRACE(ToJsonLine(config));

    const absl::StatusOr<ModelConfig> model = ReadText(ToJsonLine(config));
    if (!model.ok()) {
      ASSERT_THAT(model, IsRefusedWith("config.json: "));
      continue;
    }
    ++num_accepted;
    ASSERT_EQ(model->num_heads % model->num_kv_heads, 0);
    ASSERT_GT(model->max_positions, 0);
    ASSERT_GT(CountParameters(*model), 0);
    ASSERT_EQ(model->window > 0, std::ranges::count(model->layers, LayerKind::kSliding) > 0);
    for (const Rope& rope : model->rope) {
      ASSERT_EQ(rope.frequencies.size() * 2, model->head_dim);
      ASSERT_TRUE(std::isnormal(rope.scale));
      const bool rotates = model->Find(Role::kPositionEmbedding) == nullptr;
      for (const float frequency : rope.frequencies) {
        ASSERT_EQ(std::fpclassify(frequency), rotates ? FP_NORMAL : FP_ZERO);
      }
    }
  }
  EXPECT_GT(num_accepted, 100);
}

absl::StatusOr<GenerationConfig> ReadGeneration(
    const char* generation, absl::string_view model = R"({"model_type": "llama"})") {
  const TempFolder folder;
  folder.Write("config.json", model);
  if (generation != nullptr) folder.Write("generation_config.json", generation);
  return ReadGenerationConfig(folder.path());
}

TEST(GenerationConfigTest, HoldsOnlyTheKeysPresent) {
  ASSERT_OK_AND_ASSIGN(const GenerationConfig all, ReadGeneration(R"({
      "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05,
      "repetition_penalty": 1.1, "max_new_tokens": 2048})"));
  EXPECT_THAT(all.temperature, Optional(0.6F));
  EXPECT_THAT(all.top_k, Optional(20));
  EXPECT_THAT(all.top_p, Optional(0.95F));
  EXPECT_THAT(all.min_p, Optional(0.05F));
  EXPECT_THAT(all.repetition_penalty, Optional(1.1F));
  EXPECT_THAT(all.max_new_tokens, Optional(2048));
  EXPECT_THAT(ReadGeneration(R"({"top_k": -1})")->top_k, Optional(0));

  for (const char* file :
       {static_cast<const char*>(nullptr), R"({"top_k": null, "max_length": 9})"}) {
    ASSERT_OK_AND_ASSIGN(const GenerationConfig none, ReadGeneration(file));
    EXPECT_FALSE(none.temperature || none.top_k || none.top_p || none.min_p ||
                 none.repetition_penalty || none.max_new_tokens);
  }
}

TEST(GenerationConfigTest, NoSamplingMeansGreedyUnlessATemperatureIsGiven) {
  EXPECT_THAT(ReadGeneration(R"({"do_sample": false})")->temperature, Optional(0));
  EXPECT_THAT(ReadGeneration(R"({"do_sample": false, "temperature": 0.5})")->temperature,
              Optional(0.5));
  EXPECT_EQ(ReadGeneration(R"({"do_sample": true})")->temperature, std::nullopt);
}

TEST(GenerationConfigTest, JoinsEveryEosToken) {
  EXPECT_THAT(ReadGeneration(R"({"eos_token_id": [9, 5]})", R"({
      "model_type": "gemma3", "eos_token_id": [106, 5], "text_config": {"eos_token_id": 7}})")
                  ->eos_token_ids,
              ElementsAre(5, 7, 9, 106));
  EXPECT_THAT(ReadGeneration(R"({"eos_token_id": 128001})")->eos_token_ids, ElementsAre(128001));
  EXPECT_THAT(ReadGeneration(nullptr)->eos_token_ids, ElementsAre(2));
  EXPECT_THAT(
      ReadGeneration(nullptr, R"({"model_type": "llama", "eos_token_id": null})")->eos_token_ids,
      IsEmpty());
}

TEST(GenerationConfigTest, RefusesBadValuesByName) {
  EXPECT_THAT(ReadGeneration("{"), IsRefusedWith("generation_config.json is not valid JSON"));
  EXPECT_THAT(ReadGeneration(R"({"top_p": 2})"), IsRefusedWith("generation_config.json: top_p"));
  EXPECT_THAT(ReadGeneration(R"({"temperature": -1})"), IsRefusedWith("temperature must be"));
  EXPECT_THAT(ReadGeneration(R"({"eos_token_id": [2, "</s>"]})"), IsRefusedWith("not \"</s>\""));
  EXPECT_THAT(ReadGeneration("{}", R"({"eos_token_id": -1})"),
              IsRefusedWith("/config.json: eos_token_id"));
}

TEST(OptionalConfigTest, ABrokenLinkIsAnError) {
  const TempFolder folder;
  folder.Write("config.json", R"({"model_type": "llama"})");
  for (const char* name : {"generation_config.json", "quantize_config.json"}) {
    std::filesystem::create_symlink("gone", folder.path() / name);
  }
  EXPECT_THAT(ReadGenerationConfig(folder.path()), IsRefusedWith("generation_config.json"));
  EXPECT_THAT(ReadModelConfig(folder.path()), IsRefusedWith("quantize_config.json"));
}

}  // namespace
}  // namespace lockstep
