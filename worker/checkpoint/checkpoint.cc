#include "worker/checkpoint/checkpoint.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include <glog/logging.h>

#include "worker/base/status.h"
#include "worker/checkpoint/family.h"
#include "worker/checkpoint/quantized/quantization_config.h"
#include "worker/checkpoint/weight_files.h"
#include "worker/checkpoint/weight_finder.h"

namespace lockstep {
namespace {

// `sign` is the suffix of a tensor that shows `module` to be quantized.
absl::StatusOr<QuantizedMatrix> OpenQuantized(const QuantizationConfig* quantization,
                                              const ModelConfig& config, TensorId tensor,
                                              const StoredModule& module, absl::string_view sign) {
  if (quantization == nullptr) {
    return module.TensorError(
        sign, absl::StrCat("(", module.Find(sign)->tensor->dtype,
                           ") belongs to a quantized matrix, but config.json has no "
                           "quantization_config; download or copy the model's configs again"));
  }
  if (config.Find(tensor.role)->is_table()) {
    return module.Error("is quantized, but only linear layers may be; use another checkpoint");
  }
  Module named(*FindFamily(config.family), tensor.role, tensor.layer);
  if (std::ranges::count(named.names, module.name()) == 0) named.names = {module.name()};
  const Scheme scheme = quantization->method->SchemeOf(named);
  RETURN_IF_ERROR(quantization->config.status());
  QuantizedMatrix matrix = {module, scheme.quantization};
  RETURN_IF_ERROR(quantization->method->Open(scheme, matrix));
  return matrix;
}

class FileCheckpoint final : public Checkpoint {
 public:
  explicit FileCheckpoint(WeightFiles files) : files_(std::move(files)) {}

  // `quantization` is null for a checkpoint of floats.
  absl::Status FindWeights(const std::filesystem::path& folder, const ModelConfig& config,
                           const QuantizationConfig* quantization) {
    const WeightFinder finder(folder, files_, config);
    if (const StoredModule head = finder.FindModule(Role::kHead, 0);
        config.Find(Role::kHead) == nullptr && head.FindSignOfQuantization()) {
      return head.Error(
          "is quantized though the model is tied; set tie_word_embeddings to false in config.json "
          "to use it");
    }
    for (const TensorId tensor : ListTensors(config)) {
      const StoredModule module = finder.FindModule(tensor.role, tensor.layer);
      const auto sign = IsMatrix(config, tensor) ? module.FindSignOfQuantization() : std::nullopt;
      if (sign) {
        ASSIGN_OR_RETURN(QuantizedMatrix matrix,
                         OpenQuantized(quantization, config, tensor, module, *sign));
        RETURN_IF_ERROR(AddQuantized(tensor, std::move(matrix), finder.FirstOutput(tensor.role)));
      } else {
        ASSIGN_OR_RETURN(weights_[KeyOf(tensor)], finder.Find(tensor));
      }
    }
    if (quantization == nullptr || !quantized_.empty()) return absl::OkStatus();
    quantization->config.Reject(
        "quant_method", absl::StrCat("is \"", quantization->name,
                                     "\", but every matrix in the files is in floats; if "
                                     "they are meant to be, remove the quantization config"));
    return quantization->config.status();
  }

  TensorFormat format(TensorId tensor) const override {
    const auto found = quantized_.find(KeyOf(tensor));
    if (found == quantized_.end()) return {};
    return {found->second.matrix.quantization, found->second.column_order};
  }

  DType dtype(TensorId tensor) const override { return At(weights_, tensor).dtype; }

  absl::Status Read(TensorId tensor, Range rows, Range columns, std::byte* out) const override {
    return At(weights_, tensor).Read(rows, columns, out);
  }

  absl::Status ReadQuantized(TensorId tensor, Range rows, Range columns,
                             QuantizedRows& out) const override {
    const Quantized& found = At(quantized_, tensor);
    return found.matrix.Read(Shifted(rows, found.first_output), columns, out);
  }

  absl::StatusOr<std::vector<int32_t>> ReadColumnOrder(TensorId tensor) const override {
    return At(quantized_, tensor).matrix.ReadColumnOrder();
  }

 private:
  using Key = std::tuple<Role, int, bool>;

  struct Quantized {
    QuantizedMatrix matrix;
    int first_output;
    std::optional<Role> column_order;
  };

  static Key KeyOf(TensorId tensor) { return {tensor.role, tensor.layer, tensor.bias}; }

  template <typename T>
  static const T& At(const std::map<Key, T>& tensors, TensorId tensor) {
    const auto found = tensors.find(KeyOf(tensor));
    CHECK(found != tensors.end()) << "no such tensor of role " << static_cast<int>(tensor.role)
                                  << " in layer " << tensor.layer;
    return found->second;
  }

  absl::Status AddQuantized(TensorId tensor, QuantizedMatrix matrix, int first_output) {
    std::optional<Role> column_order;
    if (!matrix.g_idx.empty()) {
      ASSIGN_OR_RETURN(const std::vector<int32_t> order, matrix.ReadColumnOrder());
      column_order = FirstWithSameOrder(tensor.role, [&](Role role) {
        const TensorId other = {role, tensor.layer};
        if (!format(other).column_order) return false;
        const absl::StatusOr<std::vector<int32_t>> others = ReadColumnOrder(other);
        return others.ok() && *others == order;
      });
    }
    quantized_.emplace(KeyOf(tensor), Quantized{std::move(matrix), first_output, column_order});
    return absl::OkStatus();
  }

  const WeightFiles files_;
  std::map<Key, StoredWeight> weights_;
  std::map<Key, Quantized> quantized_;
};

}  // namespace

void AdoptStoredFormats(const Checkpoint& checkpoint, ModelConfig& config) {
  std::optional<DType> dtype;
  config.formats.clear();
  for (const TensorId tensor : ListTensors(config)) {
    if (!IsMatrix(config, tensor)) continue;
    if (const TensorFormat format = checkpoint.format(tensor); format.quantization) {
      config.set_format(tensor.role, tensor.layer, format);
    } else {
      const DType own = checkpoint.dtype(tensor);
      dtype = dtype.value_or(own) == own ? own : DType::kFloat32;
    }
  }
  config.dtype = dtype.value_or(config.dtype);
}

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& folder,
                                                           const ModelConfig& config) {
  ASSIGN_OR_RETURN(WeightFiles files, WeightFiles::Open(folder));
  std::optional<QuantizationConfig> quantization;
  if (!config.quant_method.empty()) {
    ASSIGN_OR_RETURN(const ConfigReader top, ConfigReader::Open(folder / "config.json"));
    ASSIGN_OR_RETURN(quantization, ReadQuantizationConfig(folder, top, config));
  }
  auto checkpoint = std::make_unique<FileCheckpoint>(std::move(files));
  RETURN_IF_ERROR(checkpoint->FindWeights(folder, config, quantization ? &*quantization : nullptr));
  return checkpoint;
}

}  // namespace lockstep
