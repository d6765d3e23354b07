#include "worker/checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include <glog/logging.h>

#include "worker/base/status.h"
#include "worker/checkpoint/family.h"
#include "worker/checkpoint/quantized/quantization_config.h"
#include "worker/checkpoint/to_floats.h"
#include "worker/checkpoint/weight_files.h"

namespace lockstep {
namespace {

std::optional<DType> FloatType(absl::string_view stored) {
  if (stored == "BF16") return DType::kBFloat16;
  if (stored == "F16") return DType::kFloat16;
  if (stored == "F32") return DType::kFloat32;
  return std::nullopt;
}

Range Shifted(Range range, int offset) { return {range.begin + offset, range.end + offset}; }

// A weight or a bias, within a stored tensor that has the right type and shape.
struct Weight {
  WeightFiles::Entry source;
  DType dtype;
  TensorShape shape;
  int first_output;  // Of the stored tensor's.
  bool transposed;

  absl::Status Read(Range rows, Range columns, std::byte* out) const {
    CHECK(shape.Contains(rows, columns)) << "a slice lies outside its tensor";
    if (rows.size() == 0) return absl::OkStatus();
    if (source.tensor->shape.size() == 1) {
      return source.ReadSlice(Shifted(columns, first_output), {0, 1}, out);
    }
    rows = Shifted(rows, first_output);
    return transposed ? source.ReadTransposed(rows, columns, out)
                      : source.ReadSlice(rows, columns, out);
  }

  absl::StatusOr<std::vector<float>> ReadRow(int row) const {
    std::vector<std::byte> stored(int64_t{shape.columns} * ElementBytes(dtype));
    RETURN_IF_ERROR(Read({row, row + 1}, {0, shape.columns}, stored.data()));
    std::vector<float> values(shape.columns);
    ToFloats(stored.data(), dtype, values);
    return values;
  }
};

// Finds a model's tensors under the names that one folder gives them.
class WeightFinder {
 public:
  WeightFinder(const std::filesystem::path& folder, const WeightFiles& files,
               const ModelConfig& config)
      : folder_(folder.string()),
        files_(files),
        config_(config),
        family_(*CHECK_NOTNULL(FindFamily(config.family))),
        prefix_(FindPrefix()) {}

  absl::StatusOr<Weight> Find(TensorId tensor) const {
    if (tensor.role == Role::kEmbedding && config_.Find(Role::kHead) == nullptr) return FindTied();
    return Check(Name(tensor), tensor);
  }

  // The tensors of a matrix. A tied model may have some for the head too.
  StoredModule FindModule(Role role, int layer) const {
    const TensorShape shape = {CountOutputs(role), config_.Extent(Spec(role).columns)};
    const auto under = [&](absl::string_view prefix) {
      return StoredModule(files_, folder_, family_.ModuleName(prefix, role, layer), shape);
    };
    if (role != Role::kHead) return under(prefix_);
    for (const absl::string_view prefix : family_.head_prefixes) {
      if (StoredModule head = under(prefix); head.Find("weight") || head.FindSignOfQuantization()) {
        return head;
      }
    }
    return under(family_.head_prefixes.front());
  }

  // Where the outputs of `role` start among those of the tensors that are stored with it.
  int FirstOutput(Role role) const { return CountOutputs(role, role); }

 private:
  const TensorSpec& Spec(Role role) const { return *family_.Find(role); }

  // Of the tensors that are stored with `role`, up to `end` in the family's table.
  int CountOutputs(Role role, std::optional<Role> end = std::nullopt) const {
    const std::string name = family_.ModuleName("", role, 0);
    int count = 0;
    for (const TensorSpec& spec : family_.tensors) {
      if (spec.role == end) break;
      if (family_.ModuleName("", spec.role, 0) == name) count += config_.Extent(spec.outputs());
    }
    return count;
  }

  bool Has(const std::string& name) const { return files_.Find(name) != nullptr; }

  // Any tensor will do as evidence, so that one that is missing is reported by its proper name.
  absl::string_view FindPrefix() const {
    for (const absl::string_view prefix : family_.prefixes) {
      for (const TensorSpec& spec : config_.tensors) {
        if (spec.role == Role::kHead) continue;
        if (Has(family_.ModuleName(prefix, spec.role, 0) + ".weight")) return prefix;
      }
    }
    return family_.prefixes.front();
  }

  std::string Name(TensorId tensor) const {
    return FindModule(tensor.role, tensor.layer).name() + (tensor.bias ? ".bias" : ".weight");
  }

  // The stored tensor `name`, if it can serve as `tensor`.
  absl::StatusOr<Weight> Check(const std::string& name, TensorId tensor) const {
    const WeightFiles::Entry* entry = files_.Find(name);
    if (entry == nullptr) {
      return InvalidArgument(folder_, ": tensor ", name, " is missing from the weights",
                             tensor.role == Role::kHead
                                 ? "; if the head is the embedding, set tie_word_embeddings to "
                                   "true in config.json"
                                 : ", but config.json calls for it");
    }
    const std::string subject = absl::StrCat(entry->file->path().string(), ": tensor ", name);
    const std::optional<DType> dtype = FloatType(entry->tensor->dtype);
    if (!dtype) {
      return absl::UnimplementedError(absl::StrCat(subject, " is ", entry->tensor->dtype,
                                                   "; weights must be BF16, F16 or F32"));
    }
    const TensorShape shape = ShapeOf(config_, tensor);
    const bool transposed = Spec(tensor.role).transposed;
    std::vector<int64_t> expected = {CountOutputs(tensor.role)};
    if (IsMatrix(config_, tensor)) {
      expected.insert(transposed ? expected.begin() : expected.end(), shape.columns);
    }
    if (entry->tensor->shape != expected) {
      return InvalidArgument(subject, " has shape ", FormatShape(entry->tensor->shape),
                             ", but config.json calls for ", FormatShape(expected));
    }
    return Weight{*entry, *dtype, shape, FirstOutput(tensor.role), transposed};
  }

  // The one matrix of a tied model is stored as the embedding, as the head, or as both.
  absl::StatusOr<Weight> FindTied() const {
    constexpr TensorId kEmbedding = {Role::kEmbedding};
    const std::string embedding_name = Name(kEmbedding);
    const std::string head_name = Name({Role::kHead});
    if (!Has(head_name)) return Check(embedding_name, kEmbedding);
    if (!Has(embedding_name)) return Check(head_name, kEmbedding);

    ASSIGN_OR_RETURN(const Weight embedding, Check(embedding_name, kEmbedding));
    ASSIGN_OR_RETURN(const Weight head, Check(head_name, kEmbedding));
    // Training the two apart moves nearly every row, so a sample tells. It includes the last row,
    // where added tokens go.
    constexpr int kIntervals = 63;
    for (int64_t sample = 0; sample <= kIntervals; ++sample) {
      const int row = sample * (config_.vocab_size - 1) / kIntervals;
      ASSIGN_OR_RETURN(const std::vector<float> embedding_row, embedding.ReadRow(row));
      ASSIGN_OR_RETURN(const std::vector<float> head_row, head.ReadRow(row));
      if (std::memcmp(embedding_row.data(), head_row.data(), head_row.size() * sizeof(float)) !=
          0) {
        return InvalidArgument(folder_, ": ", head_name, " differs from ", embedding_name,
                               " in row ", row, " though the model is tied; set ",
                               "tie_word_embeddings to false in config.json to use both");
      }
    }
    return embedding;
  }

  const std::string folder_;
  const WeightFiles& files_;
  const ModelConfig& config_;
  const Family& family_;
  const absl::string_view prefix_;
};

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
  std::map<Key, Weight> weights_;
  std::map<Key, Quantized> quantized_;
};

}  // namespace

bool TensorShape::Contains(Range row_range, Range column_range) const {
  const auto within = [](Range range, int extent) {
    return 0 <= range.begin && range.begin <= range.end && range.end <= extent;
  };
  return within(row_range, rows) && within(column_range, columns);
}

std::vector<TensorId> ListTensors(const ModelConfig& config) {
  std::vector<TensorId> tensors;
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    for (const TensorSpec& spec : config.tensors) {
      if (layer > 0 && !spec.in_each_layer()) continue;
      tensors.push_back({spec.role, layer});
      if (spec.has_bias) tensors.push_back({spec.role, layer, true});
    }
  }
  return tensors;
}

TensorShape ShapeOf(const ModelConfig& config, TensorId tensor) {
  const TensorSpec* spec = config.Find(tensor.role);
  CHECK(spec != nullptr && (spec->has_bias || !tensor.bias))
      << "no such tensor of role " << static_cast<int>(tensor.role);
  if (tensor.bias) return {1, config.Extent(spec->outputs())};
  return {config.Extent(spec->rows), config.Extent(spec->columns)};
}

bool IsMatrix(const ModelConfig& config, TensorId tensor) {
  return !tensor.bias && config.Find(tensor.role)->rows != Axis::kOne;
}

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
