// Frequencies are formed in fp32 and in the order that transformers uses, since at position
// 100,000 the last bit of a frequency is already worth up to 0.006 radians.
#include "worker/checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <string>

#include <absl/strings/str_cat.h>

#include "worker/base/quote.h"

namespace lockstep {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;
constexpr double kMinFactor = 1e-3;
constexpr double kMaxFactor = 1e6;
constexpr double kMinBase = 2;
constexpr double kMaxBase = 1e15;

struct Unscaled {
  double base;
  int head_dim;
  int context;  // max_position_embeddings

  int num_pairs() const { return head_dim / 2; }
  float PositionsPerRadian(int pair) const {
    return std::pow(static_cast<float>(base), static_cast<float>(2 * pair) / head_dim);
  }
};

struct Scaled {
  Rope rope;
  double context;  // As vLLM derives it.
};

int OriginalContext(const ConfigReader& scaling, const Unscaled& unscaled) {
  return scaling.Int("original_max_position_embeddings", 1, kMaxPositions)
      .value_or(unscaled.context);
}

Scaled Linear(const Unscaled& unscaled, double factor) {
  Scaled scaled{.context = unscaled.context * factor};
  for (int pair = 0; pair < unscaled.num_pairs(); ++pair) {
    const float frequency = 1 / unscaled.PositionsPerRadian(pair);
    scaled.rope.frequencies.push_back(frequency / static_cast<float>(factor));
  }
  return scaled;
}

// Slows the pairs that turn fewer than `low` times in the original context, keeps those that turn
// more than `high` times, and blends between.
Scaled Llama3(const ConfigReader& scaling, const Unscaled& unscaled) {
  const float factor = scaling.RequiredNumber("factor", kMinFactor, kMaxFactor);
  const float low = scaling.RequiredNumber("low_freq_factor", kMinFactor, kMaxFactor);
  const float high = scaling.RequiredNumber("high_freq_factor", low, kMaxFactor);
  const float original_context = OriginalContext(scaling, unscaled);

  Scaled scaled = Linear(unscaled, 1);
  for (float& frequency : scaled.rope.frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTwoPi);
    const float turns = 1 / wavelength * original_context;
    if (turns <= low) {
      frequency /= factor;
    } else if (turns < high) {
      const float kept = (turns - low) / (high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
  return scaled;
}

double YarnAttentionFactor(const ConfigReader& scaling, double factor) {
  if (const auto given = scaling.Number("attention_factor", kMinFactor, kMaxFactor)) return *given;
  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double above = scaling.Number("mscale", 0, kMaxFactor).value_or(0);
  const double below = scaling.Number("mscale_all_dim", 0, kMaxFactor).value_or(0);
  return above != 0 && below != 0 ? gain(above) / gain(below) : gain(1);
}

// Like Llama3, but the blend is linear in the pair's index, and attention is sharpened.
Scaled Yarn(const ConfigReader& scaling, const Unscaled& unscaled) {
  const double original_context = OriginalContext(scaling, unscaled);
  const double factor = scaling.Number("factor", kMinFactor, kMaxFactor)
                            .value_or(unscaled.context / original_context);
  const auto pair_that_turns = [&](absl::string_view key, double default_turns) {
    const double turns = scaling.Number(key, kMinFactor, kMaxFactor).value_or(default_turns);
    return unscaled.head_dim * std::log(original_context / (turns * kTwoPi)) /
           (2 * std::log(unscaled.base));
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (scaling.Bool("truncate").value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, unscaled.head_dim - 1.0);
  const float width = first == last ? 0.001 : last - first;

  Scaled scaled{.context = original_context * factor};
  scaled.rope.scale = YarnAttentionFactor(scaling, factor);
  for (int pair = 0; pair < unscaled.num_pairs(); ++pair) {
    const float inverse = unscaled.PositionsPerRadian(pair);
    const float slowed = 1 / (static_cast<float>(factor) * inverse);
    const float kept = 1 - std::clamp((pair - static_cast<float>(first)) / width, 0.0F, 1.0F);
    scaled.rope.frequencies.push_back(slowed * (1 - kept) + 1 / inverse * kept);
  }
  return scaled;
}

Scaled Scale(const ConfigReader& scaling, const Unscaled& unscaled) {
  const absl::string_view key = scaling.Has("rope_type") ? "rope_type" : "type";
  if (!scaling.Has(key) && scaling.Has("factor")) scaling.Reject("rope_type", "needs a value");
  const std::string type = scaling.String(key).value_or("default");
  if (type == "linear") {
    return Linear(unscaled, scaling.RequiredNumber("factor", kMinFactor, kMaxFactor));
  }
  if (type == "llama3") return Llama3(scaling, unscaled);
  if (type == "yarn") return Yarn(scaling, unscaled);
  // Dynamic scaling begins only past max_position_embeddings, which therefore is its limit here.
  if (type != "default" && type != "dynamic") {
    scaling.Reject(key,
                   absl::StrCat(Quoted(type), " is not supported; these RoPE types are: ",
                                "default, dynamic, linear, llama3, yarn"),
                   absl::StatusCode::kUnimplemented);
  }
  return Linear(unscaled, 1);
}

// `parameters` is the new spelling: one object with the base and the scaling. The old one has the
// base under `base_key`, and `old_scaling`, which wins since people add it to new files by hand.
Scaled ReadRope(const ConfigReader& config, const ConfigReader& parameters,
                const ConfigReader& old_scaling, absl::string_view base_key,
                const ModelConfig& model) {
  const ConfigReader& scaling = old_scaling.empty() ? parameters : old_scaling;
  for (const ConfigReader* section : {&config, &scaling}) {
    if (section->Number("partial_rotary_factor", 0, 1).value_or(1) != 1) {
      section->Reject("partial_rotary_factor", "other than 1 is not supported",
                      absl::StatusCode::kUnimplemented);
    }
  }
  std::optional<double> base = scaling.Number("rope_theta", kMinBase, kMaxBase);
  if (!base) base = parameters.Number("rope_theta", kMinBase, kMaxBase);
  if (!base) base = config.RequiredNumber(base_key, kMinBase, kMaxBase);
  return Scale(scaling, {*base, model.head_dim, model.max_positions});
}

}  // namespace

void ReadPositions(const ConfigReader& config, const Family& family, ModelConfig& model) {
  model.max_positions = config.RequiredInt(family.keys.max_positions, 1, kMaxPositions);
  if (family.Find(Role::kPositionEmbedding)) {
    model.position_offset = family.position_offset;
    model.rope.fill({std::vector<float>(model.head_dim / 2)});
    return;
  }
  const ConfigReader parameters = config.Section("rope_parameters");
  const Scaled full = ReadRope(
      config, parameters.Has("full_attention") ? parameters.Section("full_attention") : parameters,
      config.Section("rope_scaling"), "rope_theta", model);
  model.rope = {full.rope, full.rope};
  if (!family.keys.sliding_rope_base.empty()) {
    const ConfigReader sliding = parameters.Section("sliding_attention");
    model.rope[static_cast<int>(LayerKind::kSliding)] =
        ReadRope(config, sliding, sliding, family.keys.sliding_rope_base, model).rope;
  } else if (parameters.Has("sliding_attention")) {
    parameters.Reject("sliding_attention", absl::StrCat("is not supported for ", family.model_type),
                      absl::StatusCode::kUnimplemented);
  }
  if (family.context_is_scaled) return;
  model.max_positions = static_cast<int>(std::clamp<double>(full.context, 1, kMaxPositions));
}

}  // namespace lockstep
