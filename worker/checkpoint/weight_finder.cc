#include "worker/checkpoint/weight_finder.h"

#include <cstring>

#include <glog/logging.h>

#include "worker/base/status.h"
#include "worker/checkpoint/to_floats.h"

namespace lockstep {
namespace {

std::optional<DType> FloatType(absl::string_view stored) {
  if (stored == "BF16") return DType::kBFloat16;
  if (stored == "F16") return DType::kFloat16;
  if (stored == "F32") return DType::kFloat32;
  return std::nullopt;
}

}  // namespace

absl::Status StoredWeight::Read(Range rows, Range columns, std::byte* out) const {
  CHECK(shape.Contains(rows, columns)) << "a slice lies outside its tensor";
  if (rows.size() == 0) return absl::OkStatus();
  if (source.tensor->shape.size() == 1) {
    return source.ReadSlice(Shifted(columns, first_output), {0, 1}, out);
  }
  rows = Shifted(rows, first_output);
  return transposed ? source.ReadTransposed(rows, columns, out)
                    : source.ReadSlice(rows, columns, out);
}

absl::StatusOr<std::vector<float>> StoredWeight::ReadRow(int row) const {
  std::vector<std::byte> stored(int64_t{shape.columns} * ElementBytes(dtype));
  RETURN_IF_ERROR(Read({row, row + 1}, {0, shape.columns}, stored.data()));
  std::vector<float> values(shape.columns);
  ToFloats(stored.data(), dtype, values);
  return values;
}

WeightFinder::WeightFinder(const std::filesystem::path& folder, const WeightFiles& files,
                           const ModelConfig& config)
    : folder_(folder.string()),
      files_(files),
      config_(config),
      family_(*CHECK_NOTNULL(FindFamily(config.family))),
      prefix_(FindPrefix()) {}

absl::StatusOr<StoredWeight> WeightFinder::Find(TensorId tensor) const {
  if (tensor.role == Role::kEmbedding && config_.Find(Role::kHead) == nullptr) return FindTied();
  return Check(Name(tensor), tensor);
}

StoredModule WeightFinder::FindModule(Role role, int layer) const {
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

int WeightFinder::CountOutputs(Role role, std::optional<Role> end) const {
  const std::string name = family_.ModuleName("", role, 0);
  int count = 0;
  for (const TensorSpec& spec : family_.tensors) {
    if (spec.role == end) break;
    if (family_.ModuleName("", spec.role, 0) == name) count += config_.Extent(spec.outputs());
  }
  return count;
}

absl::string_view WeightFinder::FindPrefix() const {
  for (const absl::string_view prefix : family_.prefixes) {
    for (const TensorSpec& spec : config_.tensors) {
      if (spec.role == Role::kHead) continue;
      if (Has(family_.ModuleName(prefix, spec.role, 0) + ".weight")) return prefix;
    }
  }
  return family_.prefixes.front();
}

std::string WeightFinder::Name(TensorId tensor) const {
  return FindModule(tensor.role, tensor.layer).name() + (tensor.bias ? ".bias" : ".weight");
}

absl::StatusOr<StoredWeight> WeightFinder::Check(const std::string& name, TensorId tensor) const {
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
    return absl::UnimplementedError(
        absl::StrCat(subject, " is ", entry->tensor->dtype, "; weights must be BF16, F16 or F32"));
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
  return StoredWeight{*entry, *dtype, shape, FirstOutput(tensor.role), transposed};
}

absl::StatusOr<StoredWeight> WeightFinder::FindTied() const {
  constexpr TensorId kEmbedding = {Role::kEmbedding};
  const std::string embedding_name = Name(kEmbedding);
  const std::string head_name = Name({Role::kHead});
  if (!Has(head_name)) return Check(embedding_name, kEmbedding);
  if (!Has(embedding_name)) return Check(head_name, kEmbedding);

  ASSIGN_OR_RETURN(const StoredWeight embedding, Check(embedding_name, kEmbedding));
  ASSIGN_OR_RETURN(const StoredWeight head, Check(head_name, kEmbedding));
  // Training the two apart moves nearly every row, so a sample tells. It includes the last row,
  // where added tokens go.
  constexpr int kIntervals = 63;
  for (int64_t sample = 0; sample <= kIntervals; ++sample) {
    const int row = sample * (config_.vocab_size - 1) / kIntervals;
    ASSIGN_OR_RETURN(const std::vector<float> embedding_row, embedding.ReadRow(row));
    ASSIGN_OR_RETURN(const std::vector<float> head_row, head.ReadRow(row));
    if (std::memcmp(embedding_row.data(), head_row.data(), head_row.size() * sizeof(float)) != 0) {
      return InvalidArgument(folder_, ": ", head_name, " differs from ", embedding_name, " in row ",
                             row, " though the model is tied; set ",
                             "tie_word_embeddings to false in config.json to use both");
    }
  }
  return embedding;
}

}  // namespace lockstep
