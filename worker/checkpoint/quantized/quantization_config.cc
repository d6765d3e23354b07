#include "worker/checkpoint/quantized/quantization_config.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

struct NamedMethod {
  absl::string_view name;
  std::unique_ptr<Method> (*read)(const ConfigReader&, DType);
};

constexpr NamedMethod kMethods[] = {
    {"awq", ReadAwq}, {"gptq", ReadGptq},      {"compressed-tensors", ReadCompressedTensors},
    {"fp8", ReadFp8}, {"fbgemm_fp8", ReadFp8}, {"bitsandbytes", ReadBitsAndBytes}};

// Each with the method that it implies.
constexpr std::pair<const char*, const char*> kOlderFiles[] = {{"quantize_config.json", "gptq"},
                                                               {"quant_config.json", "awq"}};

absl::StatusOr<QuantizationConfig> ReadMethod(const ConfigReader& config, const char* implied,
                                              DType model_dtype) {
  const std::string name = absl::AsciiStrToLower(config.String("quant_method").value_or(implied));
  const NamedMethod* found = std::ranges::find(kMethods, name, &NamedMethod::name);
  if (found == std::end(kMethods)) {
    const std::string known = absl::StrJoin(
        kMethods, ", ", [](std::string* out, auto& method) { absl::StrAppend(out, method.name); });
    if (name.empty()) config.Reject("quant_method", "needs a value, one of: " + known);
    config.RejectChoice("quant_method", Quoted(name), known);
    return config.status();
  }
  std::unique_ptr<Method> method = found->read(config, model_dtype);
  RETURN_IF_ERROR(config.status());
  return QuantizationConfig{config, name, std::move(method)};
}

}  // namespace

absl::StatusOr<std::optional<QuantizationConfig>> ReadQuantizationConfig(
    const std::filesystem::path& folder, const ConfigReader& top, const ModelConfig& model) {
  for (const ConfigReader& level : {top, FindFamily(model.family)->TextConfig(top)}) {
    // The second is where compressed-tensors first put it.
    for (const absl::string_view key : {"quantization_config", "compression_config"}) {
      const ConfigReader config = level.Section(key);
      if (config.empty()) continue;
      // bitsandbytes was there before quant_method was.
      const bool is_bitsandbytes = config.Has("load_in_4bit") || config.Has("load_in_8bit");
      return ReadMethod(config, is_bitsandbytes ? "bitsandbytes" : "", model.dtype);
    }
  }
  RETURN_IF_ERROR(top.status());
  for (const auto& [file, implied] : kOlderFiles) {
    if (!IsPresent(folder / file)) continue;
    ASSIGN_OR_RETURN(const ConfigReader config, ConfigReader::Open(folder / file));
    return ReadMethod(config, implied, model.dtype);
  }
  return std::nullopt;
}

absl::Status PredictFormats(const QuantizationConfig& quantization, ModelConfig& model) {
  const auto& [config, name, method] = quantization;
  const Family& family = *FindFamily(model.family);
  model.quant_method = name;
  for (const TensorId tensor : ListTensors(model)) {
    if (!IsMatrix(model, tensor)) continue;
    const Scheme scheme = method->SchemeOf(Module(family, tensor.role, tensor.layer));
    if (!scheme.applies) continue;
    if (model.Find(tensor.role)->is_table()) {
      config.Reject("quant_method",
                    "quantizes the embedding here, which is not supported; use a checkpoint "
                    "that quantizes only linear layers",
                    absl::StatusCode::kUnimplemented);
    }
    const int width = ShapeOf(model, tensor).columns;
    TensorFormat format = {scheme.quantization};
    int& group_size = format.quantization.group_size;
    if (scheme.flat_blocks) group_size = std::gcd(group_size, width);
    // The order follows from the input's statistics, so matrices with one input agree on it.
    if (scheme.act_order && format.quantization.NumGroups(width) > 1) {
      format.column_order = FirstWithSameOrder(tensor.role, [&](Role other) {
        const TensorFormat earlier = model.format(other, tensor.layer);
        return earlier.column_order && earlier.quantization.group_size == group_size;
      });
    }
    model.set_format(tensor.role, tensor.layer, format);
  }
  if (model.formats.empty()) {
    config.Reject("quant_method",
                  absl::StrCat(Quoted(name), " is set to quantize none of the decoder's matrices; ",
                               "if they are floats, remove the quantization config"));
  }
  return config.status();
}

Role FirstWithSameOrder(Role role, const std::function<bool(Role)>& has_same_order) {
  using enum Role;
  if ((role == kKey || role == kValue) && has_same_order(kQuery)) return kQuery;
  if (role == kValue && has_same_order(kKey)) return kKey;
  if (role == kUp && has_same_order(kGate)) return kGate;
  return role;
}

}  // namespace lockstep
