// A model family is data: how its config.json reads, and what its tensors are called.
#pragma once

#include <span>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/model_config.h"

namespace lockstep {

// Which layers slide when the config has a window but no `layer_types`.
enum class WindowRule : uint8_t {
  kNever,  // The family has no windows, whatever the config says.
  kEveryLayer,
  kUpperLayers,  // Those from `max_window_layers` on, and only with `use_sliding_window`.
  kPattern,      // All but every `sliding_window_pattern`th.
};

struct BiasRule {
  std::vector<Role> roles;
  absl::string_view key;  // The switch in config.json. Without one the biases are always there.
};

// What a family's config.json calls things. A key is empty if it has no such setting.
struct ConfigKeys {
  absl::string_view num_layers = "num_hidden_layers";
  absl::string_view hidden_size = "hidden_size";
  absl::string_view embedding_size;
  absl::string_view ffn_size = "intermediate_size";
  absl::string_view num_heads = "num_attention_heads";
  absl::string_view num_kv_heads = "num_key_value_heads";
  absl::string_view head_dim = "head_dim";
  absl::string_view max_positions = "max_position_embeddings";
  absl::string_view sliding_rope_base;  // With it, sliding layers have a RoPE of their own.

  absl::string_view activation = "hidden_act";
  absl::string_view norm_epsilon = "rms_norm_eps";
  absl::string_view score_divisor;  // Scores scale by its inverse root, not by head_dim's.
  absl::string_view logit_cap;

  // Switches.
  absl::string_view scales_scores;
  absl::string_view scores_shrink_by_layer;
  absl::string_view norms_precede_blocks;
  absl::string_view norms_have_weights;
  absl::string_view drops_final_norm;
};

struct Family {
  absl::string_view model_type;
  std::vector<absl::string_view> architectures;

  // The config.
  absl::string_view text_section;  // The object that holds the shapes, if not the top level.
  absl::string_view defaults;      // A JSON object: what an absent key means.
  ConfigKeys keys;
  WindowRule windows = WindowRule::kNever;
  int ffn_factor = 0;  // If set, an ffn_size without a value is so many times hidden_size.

  // The arithmetic.
  float norm_weight_offset = 0;
  bool scales_embedding = false;   // By the root of hidden_size.
  bool context_is_scaled = false;  // max_position_embeddings counts the RoPE factor already.
  int position_offset = 0;

  // The tensors. A name is PREFIX + NAME, PREFIX + layer_prefix + "N." + NAME in a layer, or
  // HEAD_PREFIX + NAME for the head. Of each list of prefixes, a checkpoint uses any one.
  std::vector<TensorSpec> tensors;
  std::vector<BiasRule> biases;
  std::vector<absl::string_view> prefixes = {"model.", ""};
  std::vector<absl::string_view> head_prefixes = {""};
  absl::string_view layer_prefix = "layers.";

  // The part of config.json that describes the decoder, with this family's defaults.
  ConfigReader TextConfig(const ConfigReader& config) const;

  const TensorSpec* Find(Role role) const;  // Null if no model of the family has one.

  // A tensor's name without ".weight".
  std::string ModuleName(absl::string_view prefix, Role role, int layer) const;
};

std::span<const Family> Families();

// Null if there is none.
const Family* FindFamily(absl::string_view model_type);

}  // namespace lockstep
