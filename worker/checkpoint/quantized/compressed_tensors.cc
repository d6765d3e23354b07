// compressed-tensors. Everything is stored by row; with p = 32 / bits:
//
//   weight_packed [N, K / p], or weight [N, K] in I8 or E4M3
//   weight_scale [N, groups], or by block, or one for the tensor
//   weight_zero_point [N / p, groups], or in I8 with the shape of the scales
//   weight_g_idx [K]
//
// Packed integers are offset by half their range, like ours; those in I8 are signed.
#include <algorithm>
#include <map>
#include <vector>

#include <absl/strings/match.h>

#include "worker/base/status.h"
#include "worker/checkpoint/quantized/method.h"

namespace lockstep {
namespace {

// The entries of `targets` or `ignore`, each with a scheme. The package tries a module's name, then
// the "re:" patterns in alphabetical order, then its class.
class Targets {
 public:
  using Schemes = std::map<std::string, Scheme>;

  Targets(const ConfigReader& config, const char* key, Schemes schemes)
      : schemes_(std::move(schemes)), patterns_(config, key) {
    for (const auto& [target, scheme] : schemes_) {
      if (!absl::StartsWith(target, "re:")) continue;
      patterns_.Add(target.substr(3));
      by_pattern_.push_back(&scheme);
    }
  }

  const Scheme* Find(const Module& module) const {
    for (const std::string& name : module.names) {
      if (const Scheme* scheme = Find(name)) return scheme;
    }
    if (const std::optional<int> match = patterns_.Find(module)) return by_pattern_[*match];
    return Find(module.is_linear ? "Linear" : "Embedding");
  }

  const Schemes& schemes() const { return schemes_; }

 private:
  const Scheme* Find(const std::string& target) const {
    const auto found = schemes_.find(target);
    return found == schemes_.end() ? nullptr : &found->second;
  }

  const Schemes schemes_;
  Patterns patterns_;
  std::vector<const Scheme*> by_pattern_;
};

std::string ReadFormat(const ConfigReader& config) {
  return ReadChoice(
      config, "format",
      {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"});
}

Scheme ReadWeightArguments(const ConfigReader& weights, const std::string& format, DType dtype) {
  Scheme scheme;
  Quantization& quantization = scheme.quantization;
  quantization.scale_dtype = dtype;
  quantization.has_zeros = !weights.Bool("symmetric").value_or(true);
  if (ReadChoice(weights, "type", {"int", "float"}) == "float") {
    ReadBits(weights, "num_bits", {8});
    quantization.codes = Codes::kFp8;
    if (quantization.has_zeros) weights.Reject("symmetric", "must be true for FP8");
  } else if (format == "int-quantized" || format == "naive-quantized") {
    quantization.codes = ReadBits(weights, "num_bits", {8});
  } else {
    quantization.codes = ReadBits(weights, "num_bits", {4, 8});
  }

  const std::string strategy =
      ReadChoice(weights, "strategy", {"group", "channel", "tensor", "block"});
  if (strategy == "block") ReadBlockShape(weights, "block_structure", scheme);
  if (strategy == "group") {
    quantization.group_size = ReadGroupSize(weights, "group_size").value_or(0);
  }
  if (weights.HasString("actorder")) {
    const std::string order =
        ReadChoice(weights, "actorder", {"group", "dynamic", "weight", "static"});
    scheme.act_order = order == "group" || order == "dynamic";
  } else {
    scheme.act_order = weights.Bool("actorder").value_or(false);
  }
  return scheme;
}

Targets::Schemes ReadGroups(const ConfigReader& config, DType dtype) {
  const ConfigReader sparsity = config.Section("sparsity_config");
  ReadChoice(sparsity, "format", {"dense"});
  if (!config.Section("transform_config").empty()) {
    config.Reject("transform_config", "is not supported; use a checkpoint without rotations",
                  absl::StatusCode::kUnimplemented);
  }
  Targets::Schemes schemes;
  for (const auto& [name, group] : config.Section("config_groups").Sections()) {
    Scheme scheme = {.applies = false};
    if (group.Has("weights")) {
      const std::string format = ReadFormat(group.Has("format") ? group : config);
      scheme = ReadWeightArguments(group.Section("weights"), format, dtype);
    }
    for (const std::string& target : group.Strings("targets")) schemes[target] = scheme;
  }
  return schemes;
}

Targets::Schemes ReadIgnored(const ConfigReader& config) {
  Targets::Schemes ignored;
  for (const std::string& target : config.Strings("ignore")) ignored[target];
  return ignored;
}

absl::Status AddPackedCodes(QuantizedMatrix& matrix) {
  const StoredModule& module = matrix.module;
  const int bits = matrix.quantization.bits();
  ASSIGN_OR_RETURN(
      const auto codes,
      module.Get("weight_packed", {"I32"}, {module.rows(), CeilDiv(module.columns(), 32 / bits)}));
  matrix.codes = PackedGrid(codes, {bits, Direction::kAcross, Direction::kAcross});
  return absl::OkStatus();
}

absl::Status AddZeroPoints(QuantizedMatrix& matrix, int block_rows) {
  constexpr absl::string_view kSuffix = "weight_zero_point";
  const StoredModule& module = matrix.module;
  const Quantization format = matrix.quantization;
  const WeightFiles::Entry* stored = module.Find(kSuffix);
  if (stored == nullptr && !format.has_zeros) return absl::OkStatus();
  if (stored != nullptr && stored->tensor->dtype == "I32" && format.is_integer()) {
    const int num_words = CeilDiv(module.rows(), 32 / format.bits());
    ASSIGN_OR_RETURN(const auto zeros,
                     module.Get(kSuffix, {"I32"}, {num_words, matrix.num_groups()}));
    return matrix.AddZeros(
        PackedGrid(zeros, {format.bits(), Direction::kAcross, Direction::kDown}));
  }
  ASSIGN_OR_RETURN(const auto zeros, module.Get(kSuffix, {format.is_integer() ? "I8" : "F8_E4M3"},
                                                module.Find("weight_scale")->tensor->shape));
  const Grid<float> numbers = NumberGrid(zeros, Direction::kAcross, block_rows);
  return matrix.AddZeros([=](Range rows, Range groups, uint8_t* out) {
    std::vector<float> values(int64_t{rows.size()} * groups.size());
    RETURN_IF_ERROR(numbers(rows, groups, values.data()));
    const int middle = format.default_zero();
    for (const float value : values) {
      if (value != 0 && (value < -middle || value >= middle)) {
        return module.TensorError(kSuffix,
                                  absl::StrCat("holds ", value, ", which is out of range"));
      }
      *out++ = static_cast<int>(value) + middle;
    }
    return absl::OkStatus();
  });
}

class CompressedTensors final : public Method {
 public:
  CompressedTensors(const ConfigReader& config, DType dtype)
      : targets_(config, "config_groups", ReadGroups(config, dtype)),
        ignored_(config, "ignore", ReadIgnored(config)) {
    for (const auto& [target, scheme] : targets_.schemes()) {
      if (scheme.applies) fallback_ = scheme;
    }
    fallback_.applies = false;
  }

  Scheme SchemeOf(const Module& module) const override {
    const Scheme* found = targets_.Find(module);
    Scheme scheme = found != nullptr && found->applies ? *found : fallback_;
    scheme.applies &= ignored_.Find(module) == nullptr;
    return scheme;
  }

  absl::Status Open(const Scheme& scheme, QuantizedMatrix& matrix) const override {
    const StoredModule& module = matrix.module;
    const Codes kind = matrix.quantization.codes;
    if (kind == Codes::kInt4 || (kind == Codes::kInt8 && module.Find("weight_packed"))) {
      RETURN_IF_ERROR(AddPackedCodes(matrix));
    } else {
      ASSIGN_OR_RETURN(const auto codes,
                       module.Get("weight", {kind == Codes::kInt8 ? "I8" : "F8_E4M3"},
                                  {module.rows(), module.columns()}));
      matrix.codes = ByteGrid(codes);
    }
    ASSIGN_OR_RETURN(const int block_rows,
                     matrix.AddBlockScales("weight_scale", scheme.block_rows));
    RETURN_IF_ERROR(AddZeroPoints(matrix, block_rows));
    return matrix.AddGroupIndices("weight_g_idx", scheme.act_order);
  }

 private:
  Targets targets_;
  Targets ignored_;
  Scheme fallback_;
};

}  // namespace

std::unique_ptr<Method> ReadCompressedTensors(const ConfigReader& config, DType model_dtype) {
  return std::make_unique<CompressedTensors>(config, model_dtype);
}

}  // namespace lockstep
