// Checkpoints that each format's own tool wrote, against what that tool decodes them to.
#include <cfloat>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include <absl/strings/escaping.h>
#include <glog/logging.h>
#include <nlohmann/json.hpp>
#include <openssl/sha.h>

#include "tests/checkpoint/model_copy.h"
#include "worker/base/json.h"
#include "worker/checkpoint/family.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using enum Codes;
using enum Role;

constexpr TensorId kDownId = {kDown};

Json Parse(absl::string_view text) { return ParseJson(text, "a test").value(); }

// Some rows of some places, as floats.
std::vector<float> Decode(const Checkpoint& checkpoint, TensorId tensor, Range rows, Range places) {
  const Quantization format = checkpoint.format(tensor).quantization;
  QuantizedRows slice;
  const absl::Status status = checkpoint.ReadQuantized(tensor, rows, places, slice);
  CHECK(status.ok()) << status;
  EXPECT_EQ(slice.num_groups(), format.GroupsOf(places).size());
  std::vector<float> weights;
  for (int row = 0; row < rows.size(); ++row) {
    for (int place = places.begin; place < places.end; ++place) {
      const int group = format.GroupOf(place) - format.GroupOf(places.begin);
      weights.push_back(slice.Weight(format.codes, row, place - places.begin, group) + 0.0F);
    }
  }
  return weights;
}

// The whole matrix, with its columns in their own order.
std::vector<float> Decode(const Checkpoint& checkpoint, TensorId tensor, TensorShape shape) {
  std::vector<float> placed = Decode(checkpoint, tensor, {0, shape.rows}, {0, shape.columns});
  if (!checkpoint.format(tensor).column_order) return placed;
  const std::vector<int32_t> order = checkpoint.ReadColumnOrder(tensor).value();
  std::vector<float> weights(placed.size(), NAN);
  for (size_t i = 0; i < placed.size(); ++i) {
    weights[i - i % shape.columns + order[i % shape.columns]] = placed[i];
  }
  return weights;
}

void ExpectAsRecorded(const std::vector<float>& weights, TensorShape shape, const Json& recorded) {
  ASSERT_EQ(recorded.at("shape"), Json({shape.rows, shape.columns}));
  if (recorded.contains("sha256")) {
    std::string digest(SHA256_DIGEST_LENGTH, '\0');
    SHA256(reinterpret_cast<const uint8_t*>(weights.data()), weights.size() * sizeof(float),
           reinterpret_cast<uint8_t*>(digest.data()));
    EXPECT_EQ(absl::BytesToHexString(digest), recorded["sha256"].get<std::string>());
    return;
  }
  // Each side rounds at most four times, by half an epsilon.
  constexpr double kTolerance = 4 * FLT_EPSILON;
  for (size_t i = 0; i < recorded.at("positions").size(); ++i) {
    const float expected = recorded["values"][i];
    EXPECT_NEAR(weights[recorded["positions"][i]], expected, kTolerance * std::abs(expected));
  }
  for (int row = 0; row < shape.rows; ++row) {
    double sum = 0;
    double magnitude = 0;
    for (const float weight : std::span(weights).subspan(row * shape.columns, shape.columns)) {
      sum += weight;
      magnitude += std::abs(weight);
    }
    EXPECT_NEAR(sum, recorded["row_sums"][row].get<double>(), kTolerance * magnitude);
  }
}

class PackedFixtureTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(config_, ReadModelConfig(folder_));
    ASSERT_OK_AND_ASSIGN(checkpoint_, OpenCheckpoint(folder_, config_));
    for (const TensorId tensor : ListTensors(config_)) {
      if (checkpoint_->format(tensor).quantization) matrices_.push_back(tensor);
    }
  }

  const fs::path folder_ = Fixture("quantized") / GetParam();
  ModelConfig config_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::vector<TensorId> matrices_;
};

TEST_P(PackedFixtureTest, DecodesAsItsToolDoes) {
  const Json decoded = ReadJsonObject(folder_ / "decoded.json").value();
  const Family& family = *FindFamily(config_.family);
  // By name, so that GPT-2's queries, keys and values are one matrix again.
  std::map<std::string, std::pair<std::vector<float>, TensorShape>> modules;
  for (const TensorId tensor : matrices_) {
    const auto& prefixes = tensor.role == kHead ? family.head_prefixes : family.prefixes;
    auto& [weights, shape] =
        modules[family.ModuleName(prefixes.front(), tensor.role, tensor.layer)];
    const TensorShape part = ShapeOf(config_, tensor);
    std::ranges::copy(Decode(*checkpoint_, tensor, part), std::back_inserter(weights));
    shape = {shape.rows + part.rows, part.columns};
  }
  ASSERT_EQ(modules.size(), decoded.size());
  for (const auto& [name, module] : modules) {
    SCOPED_TRACE(name);
    ExpectAsRecorded(module.first, module.second, decoded.at(name));
  }
}

TEST_P(PackedFixtureTest, SlicesMatchTheWhole) {
  std::mt19937 random(1);
  const auto random_range = [&](int extent) -> Range {
    if (random() % 4 == 0) return {0, extent};
    const int begin = random() % extent;
    return {begin, begin + 1 + static_cast<int>(random() % (extent - begin))};
  };
  for (const TensorId tensor : matrices_) {
    const auto [height, width] = ShapeOf(config_, tensor);
    const std::vector<float> whole = Decode(*checkpoint_, tensor, {0, height}, {0, width});
    for (int trial = 0; trial < 8; ++trial) {
      Range rows = random_range(height);
      rows.end = std::min(rows.end, rows.begin + 11);  // More than a word holds.
      const Range places = random_range(width);
      std::vector<float> expected;
      for (int row = rows.begin; row < rows.end; ++row) {
        const float* line = &whole[row * width];
        expected.insert(expected.end(), line + places.begin, line + places.end);
      }
      ASSERT_TRUE(Decode(*checkpoint_, tensor, rows, places) == expected)
          << config_.Find(tensor.role)->name << " from " << rows.begin << ", " << places.begin;
    }
  }
}

TEST_P(PackedFixtureTest, TheConfigPredictsTheFiles) {
  ModelConfig adopted = config_;
  AdoptStoredFormats(*checkpoint_, adopted);
  for (const TensorId tensor : ListTensors(config_)) {
    EXPECT_TRUE(config_.format(tensor.role, tensor.layer) ==
                adopted.format(tensor.role, tensor.layer))
        << config_.Find(tensor.role)->name << " in layer " << tensor.layer;
  }
}

std::vector<std::string> FixtureNames() {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(Fixture("quantized"))) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

INSTANTIATE_TEST_SUITE_P(, PackedFixtureTest, testing::ValuesIn(FixtureNames()),
                         [](const auto& test) { return test.param; });

// Configs alone.

absl::StatusOr<ModelConfig> Predict(absl::string_view quantization) {
  const TempFolder folder;
  folder.Write("config.json", absl::StrCat(R"({"model_type": "llama", "num_hidden_layers": 12,
                                               "quantization_config": {)",
                                           quantization, "}}"));
  return ReadModelConfig(folder.path());
}

// The bits of q, k, v, o, gate, up and down in one layer, with "-" for floats.
std::string Widths(const ModelConfig& config, int layer) {
  std::string widths;
  for (const Role role : {kQuery, kKey, kValue, kAttentionOutput, kGate, kUp, kDown}) {
    const Quantization format = config.format(role, layer).quantization;
    widths += format ? std::to_string(format.bits()) : "-";
  }
  return widths;
}

TEST(QuantizationConfigTest, PredictsCodeLlamaInAwq) {
  ASSERT_OK_AND_ASSIGN(const auto config, ReadModelConfig(Fixture("configs/codellama-13b-awq")));
  EXPECT_EQ(config.quant_method, "awq");
  EXPECT_TRUE((config.format(kDown, 39) == TensorFormat{{kInt4, true, DType::kFloat16, 128}}));
  EXPECT_FALSE(config.format(kHead, 0).quantization);
}

TEST(QuantizationConfigTest, GptqMayListTheMatricesThatItQuantizes) {
  ASSERT_OK_AND_ASSIGN(const auto config, Predict(R"("quant_method": "gptq", "bits": 4,
      "modules_in_block_to_quantize": [["self_attn.k_proj", "q_proj"], ["mlp.up_proj"]])"));
  EXPECT_EQ(Widths(config, 1), "44---4-");
}

TEST(QuantizationConfigTest, SkipListsMatchPartsOfNamesAndPatterns) {
  for (const std::string start :
       {R"("quant_method": "awq", "bits": 4, "modules_to_not_convert")",
        R"("load_in_4bit": true, "llm_int8_skip_modules")",
        R"("quant_method": "gptq", "bits": 4, "modules_to_not_convert")"}) {
    ASSERT_OK_AND_ASSIGN(const auto config, Predict(start + R"(: ["model.layers.1", "2.mlp",
        "o_proj", "mlp.gate", "model.layers.[34].*k_proj", "*glob"])"));
    EXPECT_EQ(Widths(config, 1), "-------");
    EXPECT_EQ(Widths(config, 2), "444----");
    EXPECT_EQ(Widths(config, 4), "4-4-444");
    EXPECT_EQ(Widths(config, 11), "444-444");
    // Only for bitsandbytes does a list replace the default of skipping the head.
    EXPECT_EQ(config.format(kHead, 0).quantization.codes,
              config.quant_method == "bitsandbytes" ? kFp4 : kNone);
  }
  ASSERT_OK_AND_ASSIGN(const auto config,
                       Predict(R"("quant_method": "fp8", "ignored_layers": ["up_proj"])"));
  EXPECT_EQ(Widths(config, 0), "88888-8");
}

TEST(QuantizationConfigTest, ANameBeatsAPatternWhichBeatsAClass) {
  ASSERT_OK_AND_ASSIGN(const auto config, Predict(R"(
      "quant_method": "compressed-tensors", "format": "mixed-precision",
      "ignore": ["re:.*2\\.self_attn", "re:mlp", "lm_head"], "kv_cache_scheme": {"num_bits": 8},
      "sparsity_config": {"format": "dense", "global_sparsity": 0.1},
      "config_groups": {
        "a": {"targets": ["Linear", "model.layers.1.mlp.up_proj"],
              "weights": {"num_bits": 4, "group_size": 64, "actorder": true}},
        "b": {"targets": ["re:.*mlp"], "weights": {"num_bits": 8, "type": "float"}},
        "c": {"targets": ["re:.*q_proj$"], "input_activations": {"num_bits": 8}}})"));
  EXPECT_EQ(Widths(config, 0), "-444888");
  EXPECT_EQ(Widths(config, 1), "-444848");
  EXPECT_EQ(Widths(config, 2), "----888");
  EXPECT_EQ(config.format(kValue, 0).column_order, kKey);
  EXPECT_EQ(config.format(kUp, 1).column_order, kUp);
}

TEST(QuantizationConfigTest, ActOrderNeedsGroupsThatMove) {
  const auto order = [](const std::string& more) {
    return Predict(R"("quant_method": "gptq", "bits": 4, "desc_act": true)" + more)
        .value()
        .format(kValue, 0)
        .column_order;
  };
  EXPECT_EQ(order(""), kQuery);
  EXPECT_EQ(order(R"(, "group_size": -1)"), std::nullopt);
  EXPECT_EQ(order(R"(, "static_groups": true)"), std::nullopt);
}

TEST(QuantizationConfigTest, IsFoundWhereverToolsPutIt) {
  const TempFolder folder;
  const auto read = [&](absl::string_view file, absl::string_view text) {
    folder.Write(std::string(file), text);
    return ReadModelConfig(folder.path()).value().format(kDown, 0).quantization;
  };
  EXPECT_FALSE(read("config.json", R"({"model_type": "llama", "quantization_config": null})"));
  EXPECT_TRUE(
      (read("quant_config.json", R"({"w_bit": 4, "q_group_size": 64, "version": "GEMM"})") ==
       Quantization{kInt4, true, DType::kFloat16, 64}));
  EXPECT_TRUE((read("quantize_config.json", R"({"bits": 8, "group_size": -1})") ==
               Quantization{kInt8, false, DType::kFloat16, 0}));
  EXPECT_EQ(read("config.json", R"({"model_type": "gemma3", "text_config":
                                    {"quantization_config": {"quant_method": "fp8"}}})")
                .codes,
            kFp8);
}

TEST(QuantizationConfigTest, RefusesByName) {
  const std::string awq = R"("quant_method": "awq", "bits": 4, )";
  const std::string gptq = R"("quant_method": "gptq", "bits": 4, )";
  const std::string tensors = R"("quant_method": "compressed-tensors", )";
  const auto group = [&](absl::string_view weights, absl::string_view target = "Linear") {
    return absl::StrCat(tensors, R"("config_groups": {"a\n": {"targets": [")", target,
                        R"("], "weights": {)", weights, "}}}");
  };
  const std::pair<std::string, std::string> cases[] = {
      {R"("quant_method": "hqq")",
       R"(quant_method "hqq" is not supported; these are: awq, gptq, compressed-tensors, fp8, )"
       "fbgemm_fp8, bitsandbytes"},
      {R"("bits": 4, "group_size": 64)", "quant_method needs a value, one of: awq"},
      {awq + R"("version": "GEMV")", R"(version "gemv" is not supported; these are: gemm)"},
      {awq + R"("backend": "llm-awq")", R"(backend "llm-awq" is not supported)"},
      {awq + R"("group_size": 0)", "group_size must be positive"},
      {awq + R"("modules_to_not_convert": ["model"])", "none of the decoder's matrices"},
      {R"("quant_method": "awq", "bits": 8)", "bits 8 is not supported; these are: 4"},
      {R"("quant_method": "gptq", "bits": 3)", "bits 3 is not supported; these are: 4, 8"},
      {R"("quant_method": "gptq")", "bits needs a value"},
      {gptq + R"("checkpoint_format": "marlin")", "these are: gptq, gptq_v2"},
      {gptq + R"("is_marlin_format": true)", "is_marlin_format is not supported"},
      {gptq + R"("pack_dtype": "int16")", R"(pack_dtype "int16" is not supported)"},
      {gptq + R"("dynamic": {".*up": {"bits": 2}})", R"(dynamic.".*up".bits 2 is not supported)"},
      {gptq + R"("dynamic": {"-:(": {}})", R"(dynamic has the bad pattern "(")"},
      {gptq + R"x("dynamic": {"(.*)*(.*)*\\1\\d": {}, "(.+)+(.+)+[!?]": {}})x", "takes too long"},
      {absl::StrCat(gptq, R"("dynamic": {")", std::string(5000, 'a'), R"(": {}})"), "4096 bytes"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", R"("e5m2" is not supported; these are: e4m3)"},
      {R"("quant_method": "fp8", "weight_block_size": [128])", "must be two integers"},
      {R"("quant_method": "bitsandbytes")", "load_in_4bit or load_in_8bit must be true"},
      {R"("load_in_4bit": true, "bnb_4bit_quant_type": "af4")", "these are: fp4, nf4"},
      {group(R"("num_bits": 4, "type": "float")") + R"(, "format": "nvfp4-pack-quantized")",
       R"(format "nvfp4-pack-quantized" is not supported; these are: pack-quantized)"},
      {group(R"("num_bits": 4)") + R"(, "format": "int-quantized")", "num_bits 4 is not supported"},
      {group(R"("num_bits": 2)"), "num_bits 2 is not supported; these are: 4, 8"},
      {group(R"("num_bits": 8, "type": "float", "symmetric": false)"), "must be true for FP8"},
      {group(R"("num_bits": 4, "strategy": "tensor_group")"), R"("tensor_group" is not supported)"},
      {group(R"("num_bits": 4)", "Embedding"), "quantizes the embedding"},
      {tensors + R"("sparsity_config": {"format": "sparse-24-bitmask"})", "these are: dense"},
      {tensors + R"("transform_config": {"config_groups": {}})", "transform_config is not"},
  };
  for (const auto& [config, message] : cases) {
    EXPECT_THAT(Predict(config), IsRefusedWith(message)) << config;
  }
}

// Edited copies.

// Its tensors go by their suffix under the first layer's down_proj.
class Copy : public ModelCopy {
 public:
  explicit Copy(const std::string& name) : ModelCopy(name, "quantized") {}

  Tensor& operator[](absl::string_view suffix) { return tensors[Name(suffix)]; }
  void Erase(absl::string_view suffix) { CHECK_EQ(tensors.erase(Name(suffix)), 1U); }

  template <typename T>
  void Set(absl::string_view suffix, int index, T value) {
    std::memcpy(&(*this)[suffix].bytes.at(index * sizeof(T)), &value, sizeof(T));
  }

  void SetState(absl::string_view text) {
    (*this)["weight.quant_state.bitsandbytes__nf4"] = {
        "U8", {static_cast<int64_t>(text.size())}, std::string(text)};
  }

  // A JSON merge patch for quantization_config.
  void Patch(absl::string_view patch) {
    Json json = ReadJsonObject(folder().path() / "config.json").value();
    json["quantization_config"].merge_patch(Parse(patch));
    folder().Write("config.json", ToJsonLine(json));
    config = ReadModelConfig(folder().path()).value();
  }

  TensorFormat Format(Role role = kDown) const { return Open().value()->format({role}); }

  std::vector<float> Weights() const {
    return Decode(*Open().value(), kDownId, ShapeOf(config, kDownId));
  }

 private:
  static std::string Name(absl::string_view suffix) {
    return absl::StrCat("model.layers.0.mlp.down_proj.", suffix);
  }
};

using Edit = std::function<void(Copy&)>;

Edit Erasing(const char* suffix) {
  return [=](Copy& copy) { copy.Erase(suffix); };
}

Edit Patching(const char* patch) {
  return [=](Copy& copy) { copy.Patch(patch); };
}

template <typename T>
Edit Setting(const char* suffix, int index, T value) {
  return [=](Copy& copy) { copy.Set(suffix, index, value); };
}

Edit Stating(const char* text) {
  return [=](Copy& copy) { copy.SetState(text); };
}

struct Damage {
  const char* fixture;
  Edit edit;
  const char* message;
};

TEST(QuantizedFilesTest, DamageIsRefusedOnOpening) {
  const Damage cases[] = {
      {"awq_g128", Erasing("scales"), "down_proj.scales is missing"},
      {"awq_g128", Erasing("qzeros"), "down_proj.qzeros is missing"},
      {"awq_g128", Erasing("qweight"), "down_proj.qweight is missing"},
      {"awq_g128", Patching(R"({"group_size": 64})"), "[1, 32], but the config calls for [2, 32]"},
      {"awq_g128", Patching(R"({"quant_method": "gptq", "sym": false})"), "qweight has shape"},
      {"awq_g128", Patching("null"), "config.json has no quantization_config"},
      {"bnb_nf4_width72_bf16_storage", Patching("null"), "has no quantization_config"},
      {"gptq_v1_g128", Patching(R"({"bits": 8})"), "qweight has shape"},
      {"gptq_v1_g128", Patching(R"({"checkpoint_format": "gptq_v2"})"), "zero points of 7, not 8"},
      {"gptq_act_order_g64", Erasing("g_idx"), "g_idx is missing"},
      {"gptq_act_order_g64", Setting("g_idx", 5, 4), "column 5 in group 4, but there are only 4"},
      {"gptq_act_order_g64", Setting("g_idx", 5, -1), "column 5 in group -1"},
      {"gptq_v1_g128", Setting("g_idx", 0, 1), "more than 128 columns in group 1"},
      {"gptq_v1_asymmetric_per_channel_head24", Patching(R"({"meta": null})"), "zero point of 0"},
      {"gptq_v1_asymmetric_per_channel_head24",
       Patching(R"({"meta": {"quantizer": "gptqmodel:0.8.1"}})"), "zero point of 0"},
      {"gptq_dynamic_lm_head",
       [](Copy& copy) {
         std::erase_if(copy.config.tensors, [](auto& spec) { return spec.role == kHead; });
       },
       "lm_head is quantized though the model is tied"},
      {"ct_w4a16", Erasing("weight_scale"), "weight_scale is missing"},
      {"ct_w4a16", [](Copy& copy) { copy.Rename("tokens.weight", "tokens.weight_packed"); },
       "embed_tokens is quantized"},
      {"ct_w4a16_act_order_g64", Erasing("weight_g_idx"), "weight_g_idx is missing"},
      {"ct_w4a16_asymmetric_g32_head40", Erasing("weight_zero_point"), "zero_point is missing"},
      {"ct_w8a8", [](Copy& copy) { copy["weight_scale"].shape = {1, 72}; }, "shape [1, 72]"},
      {"fp8_block", Erasing("weight_scale_inv"), "weight_scale_inv is missing"},
      {"fp8_block", Patching(R"({"weight_block_size": null})"), "weight_scale_inv has shape"},
      {"fbgemm_fp8", [](Copy& copy) { copy["weight"].dtype = "F8_E5M2"; },
       "is F8_E5M2, but must be F8_E4M3"},
      {"bnb_int8", Erasing("SCB"), "SCB is missing"},
      {"bnb_int8", Setting("weight_format", 0, '\2'), "weight_format is 2"},
      {"bnb_nf4", Erasing("weight.absmax"), "absmax is missing"},
      {"bnb_nf4", Erasing("weight.quant_state.bitsandbytes__nf4"), "__nf4 is missing"},
      {"bnb_nf4", Setting("weight.quant_map", 3, 0.5F), "gives code 3 the value 0.5"},
      {"bnb_nf4", Stating("{"), "__nf4 is not valid JSON"},
      {"bnb_nf4", Stating(R"({"blocksize": 64, "shape": [192, 128]})"), "is not [128, 192]"},
      {"bnb_nf4", Stating(R"({"blocksize": 0, "shape": [128, 192]})"), "blocksize must be"},
      {"bnb_nf4", Stating(R"({"blocksize": 32, "shape": [128, 192]})"), "calls for [768]"},
      {"bnb_nf4_double", Erasing("weight.nested_absmax"), "nested_absmax is missing"},
  };
  for (const auto& [fixture, edit, message] : cases) {
    Copy copy(fixture);
    edit(copy);
    EXPECT_THAT(copy.Open(), IsRefusedWith(message)) << fixture;
  }
}

TEST(QuantizedFilesTest, DamageIsRefusedOnReading) {
  const Damage cases[] = {
      {"awq_g128", Setting<uint16_t>("scales", 130, 0x7c00), "a scale that is not finite in row 2"},
      {"bnb_nf4_double", Setting("weight.nested_absmax", 1, NAN), "not finite in row 64"},
      {"fbgemm_fp8", Setting<uint8_t>("weight", 700, 0xff), "FP8 weight that is NaN in row 5"},
      {"gptq_v1_g128", Setting("qzeros", 16, 0x77777767), "does not allow in row 1"},
  };
  for (const auto& [fixture, edit, message] : cases) {
    Copy copy(fixture);
    edit(copy);
    ASSERT_OK_AND_ASSIGN(const auto checkpoint, copy.Open());
    const auto [height, width] = ShapeOf(copy.config, kDownId);
    QuantizedRows rows;
    EXPECT_THAT(checkpoint->ReadQuantized(kDownId, {0, height}, {0, width}, rows),
                IsRefusedWith(message));
  }
}

TEST(QuantizedFilesTest, FloatsUnderAQuantizedConfigAreRefused) {
  ModelCopy copy("mistral");
  copy.folder().Write("quantize_config.json", R"({"bits": 4})");
  copy.config = ReadModelConfig(copy.folder().path()).value();
  EXPECT_THAT(copy.Open(), IsRefusedWith(R"(quantize_config.json: quant_method is "gptq", but)"));
}

TEST(QuantizedFilesTest, VariantsHoldTheSameWeights) {
  const std::pair<const char*, Edit> cases[] = {
      {"awq_g128", Patching(R"({"modules_to_not_convert": ["down_proj"]})")},
      {"awq_g64_partial_qwen2", Patching(R"({"modules_to_not_convert": null})")},
      {"gptq_v1_g128", Erasing("g_idx")},
      {"gptq_v1_g128", Patching(R"({"desc_act": true})")},
      {"gptq_act_order_g64", Patching(R"({"desc_act": false})")},
      {"gptq_v2_asymmetric_g32", Patching(R"({"sym": true})")},
      {"bnb_nf4", Patching(R"({"bnb_4bit_quant_type": "fp4"})")},
      {"ct_w4a16", [](Copy& copy) { copy.Rename("model.", ""); }},
      {"ct_w4a16",
       [](Copy& copy) { copy["weight_g_idx"] = {"I32", {256}, std::string(1024, '\xff')}; }},
      {"ct_w8a8",
       [](Copy& copy) { copy["weight_zero_point"] = {"I8", {72, 1}, std::string(72, '\0')}; }},
      {"ct_fp8_static", [](Copy& copy) { copy["weight_scale"].shape = {}; }},
      {"fbgemm_fp8", [](Copy& copy) { copy["weight_scale"].shape = {64}; }},
  };
  for (const auto& [fixture, edit] : cases) {
    const Copy original(fixture);
    Copy copy(fixture);
    edit(copy);
    ASSERT_OK(copy.Open()) << fixture;
    EXPECT_TRUE(copy.Format() == original.Format()) << fixture;
    EXPECT_TRUE(copy.Weights() == original.Weights()) << fixture;
  }
}

TEST(QuantizedFilesTest, AZeroPointOfZeroBorrowsFromItsNeighbourInGptqV1) {
  Copy copy("gptq_v1_asymmetric_per_channel_head24");
  copy.Set("qzeros", 0, 0x87654302 - 0x11111111);
  QuantizedRows rows;
  ASSERT_OK(copy.Open().value()->ReadQuantized(kDownId, {0, 8}, {0, 1}, rows));
  EXPECT_THAT(std::vector(rows.zeros(0).data(), rows.zeros(0).data() + 8),
              testing::ElementsAre(2, 0, 3, 4, 5, 6, 7, 8));
}

TEST(QuantizedFilesTest, AsymmetricGptqV1OfAnyOriginLoadsIfNoZeroPointSpills) {
  Copy copy("gptq_v1_g128");
  copy.Patch(R"({"sym": false, "meta": null})");
  copy.Set("qzeros", 0, 0xfe543210);
  QuantizedRows rows;
  ASSERT_OK(copy.Open().value()->ReadQuantized(kDownId, {0, 8}, {0, 1}, rows));
  EXPECT_THAT(std::vector(rows.zeros(0).data(), rows.zeros(0).data() + 8),
              testing::ElementsAre(1, 2, 3, 4, 5, 6, 15, 0));
}

TEST(QuantizedFilesTest, SignedZeroPointsMoveWithTheirCodes) {
  Copy copy("ct_w8a8");
  std::string zeros(72, '\0');
  std::iota(zeros.begin(), zeros.end(), -30);
  copy["weight_zero_point"] = {"I8", {72, 1}, zeros};
  QuantizedRows rows;
  ASSERT_OK(copy.Open().value()->ReadQuantized(kDownId, {0, 72}, {0, 1}, rows));
  for (int row = 0; row < 72; ++row) {
    EXPECT_EQ(rows.codes(row)[0] - rows.zeros(row)[0],
              static_cast<int8_t>(copy["weight"].bytes[row * 100]) - (row - 30));
  }
}

TEST(QuantizedFilesTest, ReadsScalesThatArePowersOfTwo) {
  Copy copy("fp8_block");
  copy.Set("weight_scale_inv", 0, 0x1p-7F);
  copy.Set("weight_scale_inv", 1, 0x1p3F);
  const std::vector<float> expected = copy.Weights();
  copy["weight_scale_inv"] = {"F8_E8M0", {1, 2}, "\x78\x82"};
  EXPECT_TRUE(copy.Weights() == expected);
  EXPECT_EQ(copy.Format().quantization.scale_dtype, DType::kBFloat16);
}

TEST(QuantizedFilesTest, AnOrderIsSharedOnlyIfEqual) {
  Copy copy("gptq_act_order_g64");
  const std::string layer = "model.layers.0.";
  for (const char* name : {"self_attn.q_proj.g_idx", "mlp.up_proj.g_idx"}) {
    std::string& groups = copy.tensors.at(layer + name).bytes;
    std::rotate(groups.begin(), groups.begin() + sizeof(int32_t), groups.end());
  }
  EXPECT_EQ(copy.Format(kKey).column_order, kKey);
  EXPECT_EQ(copy.Format(kValue).column_order, kKey);
  EXPECT_EQ(copy.Format(kUp).column_order, kUp);
}

}  // namespace
}  // namespace lockstep
