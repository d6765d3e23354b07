#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/checkpoint/family.h"
#include "worker/checkpoint/model_tensors.h"
#include "worker/checkpoint/quantized/quantized_matrix.h"
#include "worker/checkpoint/weight_files.h"

namespace lockstep {

inline Range Shifted(Range range, int offset) { return {range.begin + offset, range.end + offset}; }

// A weight or a bias, within a stored tensor that has the right type and shape.
struct StoredWeight {
  WeightFiles::Entry source;
  DType dtype;
  TensorShape shape;
  int first_output;  // Of the stored tensor's.
  bool transposed;

  absl::Status Read(Range rows, Range columns, std::byte* out) const;
  absl::StatusOr<std::vector<float>> ReadRow(int row) const;
};

// Finds a model's tensors under the names that one folder gives them. A view of `files` and
// `config`.
class WeightFinder {
 public:
  WeightFinder(const std::filesystem::path& folder, const WeightFiles& files,
               const ModelConfig& config);

  absl::StatusOr<StoredWeight> Find(TensorId tensor) const;

  // The tensors of a matrix. A tied model may have some for the head too.
  StoredModule FindModule(Role role, int layer) const;

  // Where the outputs of `role` start among those of the tensors that are stored with it.
  int FirstOutput(Role role) const { return CountOutputs(role, role); }

 private:
  const TensorSpec& Spec(Role role) const { return *family_.Find(role); }

  // Of the tensors that are stored with `role`, up to `end` in the family's table.
  int CountOutputs(Role role, std::optional<Role> end = std::nullopt) const;

  bool Has(const std::string& name) const { return files_.Find(name) != nullptr; }

  // Any tensor will do as evidence, so that one that is missing is reported by its proper name.
  absl::string_view FindPrefix() const;

  std::string Name(TensorId tensor) const;

  // The stored tensor `name`, if it can serve as `tensor`.
  absl::StatusOr<StoredWeight> Check(const std::string& name, TensorId tensor) const;

  // The one matrix of a tied model is stored as the embedding, as the head, or as both.
  absl::StatusOr<StoredWeight> FindTied() const;

  const std::string folder_;
  const WeightFiles& files_;
  const ModelConfig& config_;
  const Family& family_;
  const absl::string_view prefix_;
};

}  // namespace lockstep
