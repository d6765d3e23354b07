#include "worker/checkpoint/model_config.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <optional>
#include <utility>

#include <absl/strings/str_join.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/family.h"
#include "worker/checkpoint/quantized/quantization_config.h"
#include "worker/checkpoint/rope.h"

namespace lockstep {
namespace {

// Well past any published model, and small enough that every extent fits an int.
constexpr int kMaxVocabSize = 1 << 22;
constexpr int kMaxHiddenSize = 1 << 17;
constexpr int kMaxFfnSize = 1 << 20;
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadDim = 1024;
constexpr int kMaxLayers = 1024;

constexpr absl::StatusCode kUnsupported = absl::StatusCode::kUnimplemented;

template <typename T>
using Choices = std::initializer_list<std::pair<absl::string_view, T>>;

// What `name`, found under `key`, stands for.
template <typename T>
T Choose(const ConfigReader& config, absl::string_view key, absl::string_view name,
         Choices<T> choices) {
  std::vector<absl::string_view> names;
  for (const auto& [spelling, value] : choices) {
    if (spelling == name) return value;
    names.push_back(spelling);
  }
  config.RejectChoice(key, Quoted(name), absl::StrJoin(names, ", "));
  return choices.begin()->second;
}

bool IsKnownArchitecture(absl::string_view name) {
  return std::ranges::any_of(Families(), [&](const Family& family) {
    return std::ranges::count(family.architectures, name) > 0;
  });
}

// `model_type` picks the family. `architectures` tells a language model from, say, a classifier
// with the same body.
absl::StatusOr<const Family*> ReadFamily(const ConfigReader& config) {
  const std::optional<std::string> model_type = config.String("model_type");
  const std::vector<std::string> architectures = config.Strings("architectures");
  const Family* family = FindFamily(model_type.value_or(""));

  const std::string known = absl::StrJoin(Families(), ", ", [](std::string* out, const Family& f) {
    absl::StrAppend(out, f.model_type, " (", f.architectures.front(), ")");
  });
  const std::string architecture =
      architectures.empty() ? "" : absl::StrCat(" (", Quoted(architectures.front()), ")");
  if (!model_type) {
    config.Reject("model_type", absl::StrCat("needs a value, one of: ", known));
  } else if (family == nullptr ||
             !(architectures.empty() || std::ranges::any_of(architectures, IsKnownArchitecture))) {
    config.Reject("model_type",
                  absl::StrCat(Quoted(*model_type), architecture,
                               " is not a supported architecture; these are: ", known),
                  kUnsupported);
  }
  RETURN_IF_ERROR(config.status());
  return family;
}

void RejectUnsupported(const ConfigReader& config) {
  if (config.Bool("use_bidirectional_attention").value_or(false)) {
    config.Reject("use_bidirectional_attention", "marks an encoder, which cannot generate text",
                  kUnsupported);
  }
}

std::optional<DType> ReadDType(const ConfigReader& config) {
  const absl::string_view key = config.Has("dtype") ? "dtype" : "torch_dtype";
  const std::optional<std::string> name = config.String(key);
  if (!name) return std::nullopt;
  return Choose<DType>(
      config, key, *name,
      {{"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16}, {"float32", DType::kFloat32}});
}

void ReadSizes(const ConfigReader& config, const Family& family, ModelConfig& model) {
  const ConfigKeys& keys = family.keys;
  model.vocab_size = config.RequiredInt("vocab_size", 1, kMaxVocabSize);
  model.hidden_size = config.RequiredInt(keys.hidden_size, 1, kMaxHiddenSize);
  model.embedding_size =
      config.Int(keys.embedding_size, 1, kMaxHiddenSize).value_or(model.hidden_size);
  model.ffn_size = family.ffn_factor > 0 && !config.Has(keys.ffn_size)
                       ? family.ffn_factor * model.hidden_size
                       : config.RequiredInt(keys.ffn_size, 1, kMaxFfnSize);
  model.num_heads = config.RequiredInt(keys.num_heads, 1, kMaxHeads);
  model.num_kv_heads = config.Int(keys.num_kv_heads, 1, kMaxHeads).value_or(model.num_heads);
  if (model.num_heads % model.num_kv_heads != 0) {
    config.Reject(keys.num_kv_heads, absl::StrCat(model.num_kv_heads, " does not divide ",
                                                  keys.num_heads, " ", model.num_heads));
  }
  model.head_dim =
      config.Int(keys.head_dim, 2, kMaxHeadDim).value_or(model.hidden_size / model.num_heads);
  if (model.head_dim == 0 || model.head_dim % 2 != 0 || model.head_dim > kMaxHeadDim) {
    config.Reject(
        config.Has(keys.head_dim) ? std::string(keys.head_dim)
                                  : absl::StrCat(keys.hidden_size, " / ", keys.num_heads),
        absl::StrCat("must be even and from 2 to ", kMaxHeadDim, ", not ", model.head_dim));
  }
}

bool HasWindow(const ConfigReader& config, WindowRule rule) {
  if (rule == WindowRule::kUpperLayers && !config.Bool("use_sliding_window").value_or(false)) {
    return false;
  }
  return rule != WindowRule::kNever && config.Has("sliding_window");
}

bool SlidesByRule(const ConfigReader& config, WindowRule rule, int layer) {
  if (rule == WindowRule::kPattern) {
    const absl::string_view key =
        config.Has("sliding_window_pattern") ? "sliding_window_pattern" : "_sliding_window_pattern";
    return (layer + 1) % config.RequiredInt(key, 1, kMaxLayers) != 0;
  }
  if (!HasWindow(config, rule)) return false;
  return rule == WindowRule::kEveryLayer ||
         layer >= config.RequiredInt("max_window_layers", 0, kMaxLayers);
}

void ReadLayers(const ConfigReader& config, const Family& family, ModelConfig& model) {
  const WindowRule rule = family.windows;
  const int num_layers = config.RequiredInt(family.keys.num_layers, 1, kMaxLayers);
  if (rule != WindowRule::kNever && config.Has("layer_types")) {
    for (const std::string& type : config.Strings("layer_types")) {
      model.layers.push_back(Choose<LayerKind>(
          config, "layer_types", type,
          {{"full_attention", LayerKind::kFull}, {"sliding_attention", LayerKind::kSliding}}));
    }
    if (model.num_layers() != num_layers) {
      config.Reject("layer_types", absl::StrCat("lists ", model.num_layers(),
                                                " layers, but num_hidden_layers is ", num_layers));
    }
  } else {
    for (int layer = 0; layer < num_layers; ++layer) {
      model.layers.push_back(SlidesByRule(config, rule, layer) ? LayerKind::kSliding
                                                               : LayerKind::kFull);
    }
  }
  if (std::ranges::count(model.layers, LayerKind::kSliding) == 0) return;
  model.window = config.RequiredInt("sliding_window", 1, kMaxPositions);
  if (!HasWindow(config, rule)) {
    config.Reject("layer_types", "has sliding layers, but use_sliding_window is not true");
  }
}

void ReadArithmetic(const ConfigReader& config, const Family& family, ModelConfig& model) {
  const ConfigKeys& keys = family.keys;
  model.activation =
      Choose<Activation>(config, keys.activation, config.String(keys.activation).value_or("null"),
                         {{"silu", Activation::kSilu},
                          {"swish", Activation::kSilu},
                          {"relu", Activation::kRelu},
                          {"gelu", Activation::kGelu},
                          {"gelu_pytorch_tanh", Activation::kGeluTanh},
                          {"gelu_new", Activation::kGeluTanh},
                          {"gelu_fast", Activation::kGeluTanh}});
  const double score_divisor = keys.score_divisor.empty()
                                   ? model.head_dim
                                   : config.RequiredNumber(keys.score_divisor, 1, 1e6);
  model.score_scale =
      config.Bool(keys.scales_scores).value_or(true) ? 1 / std::sqrt(score_divisor) : 1;
  model.scores_shrink_by_layer = config.Bool(keys.scores_shrink_by_layer).value_or(false);
  if (family.scales_embedding) model.embedding_scale = std::sqrt(model.hidden_size);
  model.logit_cap = config.Number(keys.logit_cap, 0, 1e6).value_or(0);
}

void ReadNorms(const ConfigReader& config, const Family& family, ModelConfig& model) {
  constexpr double kPyTorchEpsilon = 1e-5;
  const ConfigKeys& keys = family.keys;
  model.norm_epsilon =
      keys.norm_epsilon.empty() ? kPyTorchEpsilon : config.RequiredNumber(keys.norm_epsilon, 0, 1);
  model.norm_weight_offset = family.norm_weight_offset;
  model.norms_follow_blocks = !config.Bool(keys.norms_precede_blocks).value_or(true);
  if (!config.Bool(keys.norms_have_weights).value_or(true)) {
    config.Reject(keys.norms_have_weights, "is false, but only norms with weights are supported",
                  kUnsupported);
  }
}

std::vector<TensorSpec> ReadTensors(const ConfigReader& config, const Family& family,
                                    const ModelConfig& model, bool tied) {
  std::vector<TensorSpec> tensors = family.tensors;
  const auto drop = [&](Role role) {
    std::erase_if(tensors, [&](const TensorSpec& spec) { return spec.role == role; });
  };
  if (tied) drop(Role::kHead);
  if (model.embedding_size == model.hidden_size) {
    drop(Role::kProjectIn);
    drop(Role::kProjectOut);
  }
  if (model.norms_follow_blocks || config.Bool(family.keys.drops_final_norm).value_or(false)) {
    drop(Role::kFinalNorm);
  }
  for (const BiasRule& rule : family.biases) {
    if (!rule.key.empty() && !config.Bool(rule.key).value_or(false)) continue;
    for (TensorSpec& spec : tensors) spec.has_bias |= std::ranges::count(rule.roles, spec.role) > 0;
  }
  return tensors;
}

}  // namespace

float ModelConfig::ScoreScale(int layer) const {
  return scores_shrink_by_layer ? score_scale / static_cast<float>(layer + 1) : score_scale;
}

int ModelConfig::Extent(Axis axis) const {
  switch (axis) {
    case Axis::kOne:
      break;
    case Axis::kHidden:
      return hidden_size;
    case Axis::kHeadDim:
      return head_dim;
    case Axis::kQueries:
      return num_heads * head_dim;
    case Axis::kKeys:
      return num_kv_heads * head_dim;
    case Axis::kFfn:
      return ffn_size;
    case Axis::kVocab:
      return vocab_size;
    case Axis::kEmbedded:
      return embedding_size;
    case Axis::kPositions:
      return position_offset + max_positions;
  }
  return 1;
}

const TensorSpec* ModelConfig::Find(Role role) const {
  const auto found = std::ranges::find(tensors, role, &TensorSpec::role);
  return found == tensors.end() ? nullptr : &*found;
}

TensorFormat ModelConfig::format(Role role, int layer) const {
  return formats.empty() ? TensorFormat{} : formats[layer][static_cast<int>(role)];
}

void ModelConfig::set_format(Role role, int layer, const TensorFormat& format) {
  formats.resize(num_layers());
  formats[layer][static_cast<int>(role)] = format;
}

absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const ConfigReader top, ConfigReader::Open(folder / "config.json"));
  ASSIGN_OR_RETURN(const Family* family, ReadFamily(top));
  const ConfigReader text = family->TextConfig(top);
  RejectUnsupported(top);
  RejectUnsupported(text);

  // What concerns the whole of a multimodal model may stand at either level; the top one wins.
  ModelConfig model{.family = std::string(family->model_type)};
  model.dtype = ReadDType(top).value_or(ReadDType(text).value_or(model.dtype));
  const bool tied =
      top.Bool("tie_word_embeddings").value_or(text.Bool("tie_word_embeddings").value_or(false));

  ReadSizes(text, *family, model);
  ReadLayers(text, *family, model);
  ReadPositions(text, *family, model);
  ReadArithmetic(text, *family, model);
  ReadNorms(text, *family, model);
  model.tensors = ReadTensors(text, *family, model, tied);
  RETURN_IF_ERROR(top.status());

  ASSIGN_OR_RETURN(const auto quantization, ReadQuantizationConfig(folder, top, model));
  if (quantization) RETURN_IF_ERROR(PredictFormats(*quantization, model));
  return model;
}

}  // namespace lockstep
