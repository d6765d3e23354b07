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

BiasRule LayerNorms() { return {{kAttentionNorm, kFfnNorm, kFinalNorm}}; }

BiasRule UngatedBiases(absl::string_view key = "") {
  return {{kQuery, kKey, kValue, kAttentionOutput, kUp, kDown}, key};
}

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
      .keys = {.sliding_rope_base = "rope_local_base_freq",
               .activation = "hidden_activation",
               .score_divisor = "query_pre_attn_scalar",
               .logit_cap = "final_logit_softcapping"},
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

Family Opt() {
  return {
      .model_type = "opt",
      .architectures = {"OPTForCausalLM", "OPTModel"},
      .defaults = R"({
        "vocab_size": 50272, "hidden_size": 768, "ffn_dim": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 2048, "activation_function": "relu",
        "enable_bias": true, "tie_word_embeddings": true, "eos_token_id": 2})",
      .keys = {.embedding_size = "word_embed_proj_dim",
               .ffn_size = "ffn_dim",
               .num_kv_heads = "",
               .head_dim = "",
               .activation = "activation_function",
               .norm_epsilon = "",
               .norms_precede_blocks = "do_layer_norm_before",
               .norms_have_weights = "layer_norm_elementwise_affine",
               .drops_final_norm = "_remove_final_layer_norm"},
      .position_offset = 2,
      .tensors = {{kEmbedding, "embed_tokens", kVocab, kEmbedded},
                  {kProjectIn, "project_in", kHidden, kEmbedded},
                  {kPositionEmbedding, "embed_positions", kPositions, kHidden},
                  {kFinalNorm, "final_layer_norm", kOne, kHidden},
                  {kProjectOut, "project_out", kEmbedded, kHidden},
                  {kHead, "lm_head", kVocab, kEmbedded},
                  {kAttentionNorm, "self_attn_layer_norm", kOne, kHidden},
                  {kQuery, "self_attn.q_proj", kQueries, kHidden},
                  {kKey, "self_attn.k_proj", kKeys, kHidden},
                  {kValue, "self_attn.v_proj", kKeys, kHidden},
                  {kAttentionOutput, "self_attn.out_proj", kHidden, kQueries},
                  {kFfnNorm, "final_layer_norm", kOne, kHidden},
                  {kUp, "fc1", kFfn, kHidden},
                  {kDown, "fc2", kHidden, kFfn}},
      .biases = {LayerNorms(), UngatedBiases("enable_bias")},
      .prefixes = {"model.decoder.", "decoder."},
  };
}

TensorSpec Conv1d(Role role, const char* name, Axis rows, Axis columns) {
  return {.role = role, .name = name, .rows = rows, .columns = columns, .transposed = true};
}

// Its first configs are older than the key for the type, and their weights are in fp32.
Family Gpt2() {
  return {
      .model_type = "gpt2",
      .architectures = {"GPT2LMHeadModel", "GPT2Model"},
      .defaults = R"({
        "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "torch_dtype": "float32",
        "tie_word_embeddings": true, "eos_token_id": 50256})",
      .keys = {.num_layers = "n_layer",
               .hidden_size = "n_embd",
               .ffn_size = "n_inner",
               .num_heads = "n_head",
               .num_kv_heads = "",
               .head_dim = "",
               .max_positions = "n_positions",
               .activation = "activation_function",
               .norm_epsilon = "layer_norm_epsilon",
               .scales_scores = "scale_attn_weights",
               .scores_shrink_by_layer = "scale_attn_by_inverse_layer_idx"},
      .ffn_factor = 4,
      .tensors = {{kEmbedding, "wte", kVocab, kHidden},
                  {kPositionEmbedding, "wpe", kPositions, kHidden},
                  {kFinalNorm, "ln_f", kOne, kHidden},
                  {kHead, "lm_head", kVocab, kHidden},
                  {kAttentionNorm, "ln_1", kOne, kHidden},
                  Conv1d(kQuery, "attn.c_attn", kQueries, kHidden),
                  Conv1d(kKey, "attn.c_attn", kKeys, kHidden),
                  Conv1d(kValue, "attn.c_attn", kKeys, kHidden),
                  Conv1d(kAttentionOutput, "attn.c_proj", kHidden, kQueries),
                  {kFfnNorm, "ln_2", kOne, kHidden},
                  Conv1d(kUp, "mlp.c_fc", kFfn, kHidden),
                  Conv1d(kDown, "mlp.c_proj", kHidden, kFfn)},
      .biases = {LayerNorms(), UngatedBiases()},
      .prefixes = {"transformer.", ""},
      .layer_prefix = "h.",
  };
}

}  // namespace

ConfigReader Family::TextConfig(const ConfigReader& config) const {
  return (text_section.empty() ? config : config.Section(text_section)).WithDefaults(defaults);
}

const TensorSpec* Family::Find(Role role) const {
  const auto found = std::ranges::find(tensors, role, &TensorSpec::role);
  return found == tensors.end() ? nullptr : &*found;
}

std::string Family::ModuleName(absl::string_view prefix, Role role, int layer) const {
  const TensorSpec& spec = *Find(role);
  return spec.in_each_layer() ? absl::StrCat(prefix, layer_prefix, layer, ".", spec.name)
                              : absl::StrCat(prefix, spec.name);
}

std::span<const Family> Families() {
  static const auto* const families = new std::vector<Family>{
      Llama(), Mistral(), Qwen2(), Qwen3(), Gemma3Text(), Gemma3(), Opt(), Gpt2()};
  return *families;
}

const Family* FindFamily(absl::string_view model_type) {
  const std::span<const Family> families = Families();
  const auto found = std::ranges::find(families, model_type, &Family::model_type);
  return found == families.end() ? nullptr : &*found;
}

}  // namespace lockstep
