#include "worker/checkpoint/family.h"

#include <algorithm>
#include <initializer_list>

#include <absl/strings/str_cat.h>

namespace lockstep {
namespace {

using enum Axis;
using enum Role;
using Tensors = std::vector<TensorSpec>;

Tensors Join(std::initializer_list<Tensors> tables) {
  Tensors joined;
  for (const Tensors& table : tables) joined.insert(joined.end(), table.begin(), table.end());
  return joined;
}

Tensors GatedDecoder() {
  return {
      {kEmbedding, "embed_tokens", kVocab, kHidden},
      {kFinalNorm, "norm", kOne, kHidden},
      {kHead, "lm_head", kVocab, kHidden},
      {kAttentionNorm, "input_layernorm", kOne, kHidden},
      {kQuery, "self_attn.q_proj", kQueries, kHidden},
      {kKey, "self_attn.k_proj", kKeys, kHidden},
      {kValue, "self_attn.v_proj", kKeys, kHidden},
      {kAttentionOutput, "self_attn.o_proj", kHidden, kQueries},
      {kGate, "mlp.gate_proj", kFfn, kHidden},
      {kUp, "mlp.up_proj", kFfn, kHidden},
      {kDown, "mlp.down_proj", kHidden, kFfn},
  };
}

Tensors LlamaNorms() { return {{kFfnNorm, "post_attention_layernorm", kOne, kHidden}}; }

// Here `post_attention_layernorm` has another role than in Llama.
Tensors GemmaNorms() {
  return {
      {kPostAttentionNorm, "post_attention_layernorm", kOne, kHidden},
      {kFfnNorm, "pre_feedforward_layernorm", kOne, kHidden},
      {kPostFfnNorm, "post_feedforward_layernorm", kOne, kHidden},
  };
}

Tensors HeadNorms() {
  return {
      {kQueryNorm, "self_attn.q_norm", kOne, kHeadDim},
      {kKeyNorm, "self_attn.k_norm", kOne, kHeadDim},
  };
}

BiasRule AttentionBias() { return {{kQuery, kKey, kValue, kAttentionOutput}, "attention_bias"}; }

Family Llama() {
  return {
      .model_type = "llama",
      .architectures = {"LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"},
      .defaults = R"({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2})",
      .tensors = Join({GatedDecoder(), LlamaNorms()}),
      .biases = {AttentionBias(), {{kGate, kUp, kDown}, "mlp_bias"}},
  };
}

Family Mistral() {
  return {
      .model_type = "mistral",
      .architectures = {"MistralForCausalLM", "MistralModel"},
      .defaults = R"({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "sliding_window": 4096,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2})",
      .windows = WindowRule::kEveryLayer,
      .tensors = Join({GatedDecoder(), LlamaNorms()}),
  };
}

Family Qwen2() {
  return {
      .model_type = "qwen2",
      .architectures = {"Qwen2ForCausalLM", "Qwen2Model"},
      .defaults = R"({
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4})",
      .windows = WindowRule::kUpperLayers,
      .tensors = Join({GatedDecoder(), LlamaNorms()}),
      .biases = {{.roles = {kQuery, kKey, kValue}}},
  };
}

Family Qwen3() {
  return {
      .model_type = "qwen3",
      .architectures = {"Qwen3ForCausalLM", "Qwen3Model"},
      .defaults = R"({
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "head_dim": 128,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4})",
      .windows = WindowRule::kUpperLayers,
      .tensors = Join({GatedDecoder(), LlamaNorms(), HeadNorms()}),
      .biases = {AttentionBias()},
  };
}

Family Gemma3Text() {
  return {
      .model_type = "gemma3_text",
      .architectures = {"Gemma3ForCausalLM", "Gemma3TextModel"},
      .defaults = R"({
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 131072, "sliding_window": 4096, "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "_sliding_window_pattern": 6, "tie_word_embeddings": true,
        "eos_token_id": 1})",
      .activation_key = "hidden_activation",
      .score_divisor_key = "query_pre_attn_scalar",
      .logit_cap_key = "final_logit_softcapping",
      .sliding_rope_base_key = "rope_local_base_freq",
      .windows = WindowRule::kPattern,
      .norm_weight_offset = 1,
      .scales_embedding = true,
      .context_is_scaled = true,
      .tensors = Join({GatedDecoder(), GemmaNorms(), HeadNorms()}),
      .biases = {AttentionBias()},
  };
}

// The text part of a multimodal checkpoint.
Family Gemma3() {
  Family family = Gemma3Text();
  family.model_type = "gemma3";
  family.architectures = {"Gemma3ForConditionalGeneration", "Gemma3Model"};
  family.text_section = "text_config";
  family.prefixes = {"language_model.model.", "model.language_model.", "language_model."};
  family.head_prefixes = {"language_model.", ""};
  return family;
}

}  // namespace

ConfigReader Family::TextConfig(const ConfigReader& config) const {
  return (text_section.empty() ? config : config.Section(text_section)).WithDefaults(defaults);
}

std::string Family::ModuleName(absl::string_view prefix, Role role, int layer) const {
  const TensorSpec& spec = *std::ranges::find(tensors, role, &TensorSpec::role);
  return spec.in_each_layer() ? absl::StrCat(prefix, layer_prefix, layer, ".", spec.name)
                              : absl::StrCat(prefix, spec.name);
}

std::span<const Family> Families() {
  static const auto* const families =
      new std::vector<Family>{Llama(), Mistral(), Qwen2(), Qwen3(), Gemma3Text(), Gemma3()};
  return *families;
}

const Family* FindFamily(absl::string_view model_type) {
  const std::span<const Family> families = Families();
  const auto found = std::ranges::find(families, model_type, &Family::model_type);
  return found == families.end() ? nullptr : &*found;
}

}  // namespace lockstep
