// GPTQ. Everything is stored by column, with p = 32 / bits fields in a word:
//
//   qweight [K / p, N]    qzeros [groups, N / p]    scales [groups, N]    g_idx [K]
//
// Version 1 stores each zero point less one.
#include <algorithm>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "worker/base/status.h"
#include "worker/checkpoint/quantized/method.h"

namespace lockstep {
namespace {

// From 0.9 on, GPTQModel subtracts the ones from a word as a whole, which adding them undoes.
bool SubtractsWholeWords(absl::string_view quantizer) {
  if (!absl::ConsumePrefix(&quantizer, "gptqmodel:")) return false;
  const bool is_early = absl::ConsumePrefix(&quantizer, "0.") && quantizer.find('.') == 1 &&
                        !absl::StartsWith(quantizer, "9");
  return !is_early;
}

// A zero point of 0 does not fit version 1, and writers differ on what it does to the fields above
// it: AutoGPTQ overwrites them. Without one, all agree.
absl::Status CheckNoZeroPointSpills(const StoredModule& module, WeightFiles::Entry zeros,
                                    int bits) {
  ASSIGN_OR_RETURN(const std::vector<uint32_t> words, zeros.ReadAll<uint32_t>());
  const uint32_t mask = (1U << bits) - 1;
  for (int shift = 0; shift < 32 - bits; shift += bits) {
    if (std::ranges::none_of(words,
                             [&](uint32_t word) { return (word >> shift & mask) == mask; })) {
      continue;
    }
    return module.TensorError(
        "qzeros",
        "has a zero point of 0 in GPTQ's first format, which older writers store by destroying its "
        "neighbours; use a checkpoint that is symmetric, in gptq_v2, or by GPTQModel 0.9 or later");
  }
  return absl::OkStatus();
}

class Gptq final : public Method {
 public:
  explicit Gptq(const ConfigReader& config)
      : skipped_(config, "modules_to_not_convert"),
        chosen_(config.NestedStrings("modules_in_block_to_quantize")),
        patterns_(config, "dynamic"),
        quantizes_head_(config.Bool("lm_head").value_or(false)) {
    const absl::string_view key = config.Has("checkpoint_format") ? "checkpoint_format" : "format";
    is_version_1_ = ReadChoice(config, key, {"gptq", "gptq_v2"}) == "gptq";
    ReadChoice(config, "pack_dtype", {"int32"});
    if (config.Bool("is_marlin_format").value_or(false)) {
      config.Reject("is_marlin_format", "is not supported; these formats are: gptq, gptq_v2",
                    absl::StatusCode::kUnimplemented);
    }
    const ConfigReader meta = config.Section("meta");
    is_reversible_ = std::ranges::any_of(meta.Strings("quantizer"), SubtractsWholeWords);
    // Groups that are fixed before the columns are sorted stay runs.
    has_static_groups_ =
        config.Bool("static_groups").value_or(meta.Bool("static_groups").value_or(false));

    base_.quantization = {ReadBits(config, "bits", {4, 8}), false, DType::kFloat16, 128};
    base_ = Override(config);
    for (const auto& [entry, overrides] : config.Section("dynamic").Sections()) {
      absl::string_view pattern = entry;
      const bool excludes = absl::ConsumePrefix(&pattern, "-:");
      absl::ConsumePrefix(&pattern, "+:");
      patterns_.Add(std::string(pattern));
      dynamic_.push_back(excludes ? base_ : Override(overrides));
      dynamic_.back().applies = !excludes;
    }
  }

  Scheme SchemeOf(const Module& module) const override {
    const std::optional<int> match = patterns_.Find(module);
    Scheme scheme = match ? dynamic_[*match] : base_;
    scheme.applies &= IsChosen(module) && !skipped_.Contains(module);
    return scheme;
  }

  absl::Status Open(const Scheme& scheme, QuantizedMatrix& matrix) const override {
    using enum Direction;
    const StoredModule& module = matrix.module;
    const int bits = matrix.quantization.bits();
    const int num_groups = matrix.num_groups();
    ASSIGN_OR_RETURN(
        const auto codes,
        module.Get("qweight", {"I32"}, {CeilDiv(module.columns(), 32 / bits), module.rows()}));
    ASSIGN_OR_RETURN(const auto zeros, module.Get("qzeros", {"I32"},
                                                  {num_groups, CeilDiv(module.rows(), 32 / bits)}));
    matrix.codes = PackedGrid(codes, {.bits = bits, .words = kDown, .fields = kAcross});
    RETURN_IF_ERROR(matrix.AddScales("scales", {num_groups, module.rows()}, kDown));

    const uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
    RETURN_IF_ERROR(matrix.AddZeros(PackedGrid(
        zeros,
        {.bits = bits, .words = kDown, .fields = kDown, .addend = is_version_1_ ? ones : 0})));
    if (matrix.quantization.has_zeros && is_version_1_ && !is_reversible_) {
      RETURN_IF_ERROR(CheckNoZeroPointSpills(module, zeros, bits));
    }
    return matrix.AddGroupIndices("g_idx", scheme.act_order);
  }

 private:
  bool IsChosen(const Module& module) const {
    if (!module.in_a_layer) return module.role == Role::kHead && quantizes_head_;
    return chosen_.empty() || std::ranges::any_of(chosen_, [&](const std::string& end) {
             return absl::EndsWith(module.names.front(), end);
           });
  }

  Scheme Override(const ConfigReader& config) const {
    Scheme scheme = base_;
    Quantization& format = scheme.quantization;
    if (config.Has("bits")) format.codes = ReadBits(config, "bits", {4, 8});
    format.has_zeros = !config.Bool("sym").value_or(!format.has_zeros);
    format.group_size = ReadGroupSize(config, "group_size").value_or(format.group_size);
    scheme.act_order = config.Bool("desc_act").value_or(scheme.act_order) && !has_static_groups_;
    return scheme;
  }

  SkipList skipped_;
  std::vector<std::string> chosen_;  // The ends of names in a layer; all of them if empty.
  Patterns patterns_;
  bool quantizes_head_;
  bool is_version_1_;
  bool is_reversible_;
  bool has_static_groups_;
  Scheme base_;
  std::vector<Scheme> dynamic_;  // By pattern.
};

}  // namespace

std::unique_ptr<Method> ReadGptq(const ConfigReader& config, DType /*model_dtype*/) {
  return std::make_unique<Gptq>(config);
}

}  // namespace lockstep
