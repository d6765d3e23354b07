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
#include "worker/checkpoint/weight_files.h"

namespace lockstep {
namespace {

std::optional<DType> FloatType(absl::string_view stored) {
  if (stored == "BF16") return DType::kBFloat16;
  if (stored == "F16") return DType::kFloat16;
  if (stored == "F32") return DType::kFloat32;
  return std::nullopt;
}

// A stored tensor that has the type and the shape of a weight.
struct Weight {
  WeightFiles::Entry source;
  DType dtype;
  TensorShape shape;

  absl::Status Read(Range rows, Range columns, std::byte* out) const {
    CHECK(shape.Contains(rows, columns)) << "a slice lies outside its tensor";
    const int64_t element_bytes = ElementBytes(dtype);
    // Whole rows adjoin in the file, and make a single read.
    const int rows_per_read = columns.size() == shape.columns ? rows.size() : 1;
    const size_t read_bytes = element_bytes * rows_per_read * columns.size();
    for (int64_t row = rows.begin; row < rows.end; row += rows_per_read, out += read_bytes) {
      const int64_t offset = (row * shape.columns + columns.begin) * element_bytes;
      RETURN_IF_ERROR(source.file->Read(*source.tensor, offset, {out, read_bytes}));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> ReadRow(int row) const {
    std::vector<float> values(shape.columns);
    std::vector<uint16_t> halves(shape.columns);
    void* out = dtype == DType::kFloat32 ? static_cast<void*>(values.data()) : halves.data();
    RETURN_IF_ERROR(Read({row, row + 1}, {0, shape.columns}, static_cast<std::byte*>(out)));
    if (dtype == DType::kBFloat16) std::ranges::transform(halves, values.begin(), BFloat16ToFloat);
    if (dtype == DType::kFloat16) std::ranges::transform(halves, values.begin(), Float16ToFloat);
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

 private:
  const TensorSpec& Spec(Role role) const {
    return *std::ranges::find(family_.tensors, role, &TensorSpec::role);
  }

  bool Has(const std::string& name) const { return files_.Find(name) != nullptr; }

  std::string NameUnder(absl::string_view prefix, TensorId tensor) const {
    const TensorSpec& spec = Spec(tensor.role);
    const std::string layer =
        spec.in_each_layer() ? absl::StrCat(family_.layer_prefix, tensor.layer, ".") : "";
    return absl::StrCat(prefix, layer, spec.name, tensor.bias ? ".bias" : ".weight");
  }

  // Any tensor will do as evidence, so that one that is missing is reported by its proper name.
  absl::string_view FindPrefix() const {
    for (const absl::string_view prefix : family_.prefixes) {
      for (const TensorSpec& spec : config_.tensors) {
        if (spec.role != Role::kHead && Has(NameUnder(prefix, {spec.role}))) return prefix;
      }
    }
    return family_.prefixes.front();
  }

  std::string Name(TensorId tensor) const {
    if (tensor.role != Role::kHead) return NameUnder(prefix_, tensor);
    for (const absl::string_view prefix : family_.head_prefixes) {
      if (std::string name = NameUnder(prefix, tensor); Has(name)) return name;
    }
    return NameUnder(family_.head_prefixes.front(), tensor);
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
    std::vector<int64_t> expected = {shape.rows, shape.columns};
    if (tensor.bias || Spec(tensor.role).rows == Axis::kOne) expected.erase(expected.begin());
    if (entry->tensor->shape != expected) {
      return InvalidArgument(subject, " has shape ", FormatShape(entry->tensor->shape),
                             ", but config.json calls for ", FormatShape(expected));
    }
    return Weight{*entry, *dtype, shape};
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

class FileCheckpoint final : public Checkpoint {
 public:
  explicit FileCheckpoint(WeightFiles files) : files_(std::move(files)) {}

  absl::Status FindWeights(const std::filesystem::path& folder, const ModelConfig& config) {
    const WeightFinder finder(folder, files_, config);
    for (const TensorId tensor : ListTensors(config)) {
      ASSIGN_OR_RETURN(weights_[KeyOf(tensor)], finder.Find(tensor));
    }
    return absl::OkStatus();
  }

  DType dtype(TensorId tensor) const override { return At(tensor).dtype; }

  absl::Status Read(TensorId tensor, Range rows, Range columns, std::byte* out) const override {
    return At(tensor).Read(rows, columns, out);
  }

 private:
  using Key = std::tuple<Role, int, bool>;

  static Key KeyOf(TensorId tensor) { return {tensor.role, tensor.layer, tensor.bias}; }

  const Weight& At(TensorId tensor) const {
    const auto found = weights_.find(KeyOf(tensor));
    CHECK(found != weights_.end())
        << "no tensor of role " << static_cast<int>(tensor.role) << " in layer " << tensor.layer;
    return found->second;
  }

  const WeightFiles files_;
  std::map<Key, Weight> weights_;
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
  if (tensor.bias) return {1, config.Extent(spec->rows)};
  return {config.Extent(spec->rows), config.Extent(spec->columns)};
}

void AdoptStoredFormats(const Checkpoint& checkpoint, ModelConfig& config) {
  std::optional<DType> dtype;
  config.formats.clear();
  for (const TensorId tensor : ListTensors(config)) {
    if (tensor.bias || config.Find(tensor.role)->rows == Axis::kOne) continue;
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
  auto checkpoint = std::make_unique<FileCheckpoint>(std::move(files));
  RETURN_IF_ERROR(checkpoint->FindWeights(folder, config));
  return checkpoint;
}

}  // namespace lockstep
