// A quantized matrix in the files, with its layout hidden behind grids.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/quantized_rows.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/quantized/grids.h"

namespace lockstep {

// The tensors NAME.SUFFIX that hold one matrix. A view of `files`.
class StoredModule {
 public:
  using DTypes = std::initializer_list<absl::string_view>;

  StoredModule(const WeightFiles& files, std::string folder, std::string name, TensorShape shape);

  const std::string& name() const { return name_; }
  int rows() const { return shape_.rows; }
  int columns() const { return shape_.columns; }

  const WeightFiles::Entry* Find(absl::string_view suffix) const;  // Null if there is none.

  // A tensor that must be there, with one of `dtypes` and this shape.
  absl::StatusOr<WeightFiles::Entry> Get(absl::string_view suffix, DTypes dtypes,
                                         const std::vector<int64_t>& shape) const;

  // The suffix of a tensor that shows the matrix to be quantized, by whatever method.
  std::optional<absl::string_view> FindSignOfQuantization() const;

  // "FOLDER: NAME PROBLEM" and "FOLDER: tensor NAME.SUFFIX PROBLEM".
  absl::Status Error(absl::string_view problem) const;
  absl::Status TensorError(absl::string_view suffix, absl::string_view problem) const;

 private:
  const WeightFiles& files_;
  std::string folder_;
  std::string name_;
  TensorShape shape_;
};

// A method's layout fills it in; after that, any thread may read.
struct QuantizedMatrix {
  StoredModule module;
  Quantization quantization;
  Grid<uint8_t> codes;
  Grid<float> scales;
  Grid<uint8_t> zeros;  // If stored. Without `has_zeros`, reads check that they are the default.
  std::string g_idx;    // The suffix of each column's group, unless groups are runs of columns.

  // Takes scales from the tensor `suffix`, which has this shape. See NumberGrid.
  absl::Status AddScales(absl::string_view suffix, const std::vector<int64_t>& shape,
                         Direction direction, int rows_per_scale = 1);

  // The same for scales by block of `block_rows` and a group, stored kAcross. Without groups, they
  // may be by row or for the whole tensor. Returns how many rows share one.
  absl::StatusOr<int> AddBlockScales(absl::string_view suffix, int block_rows);

  // Takes the zero points, and believes a sample of them over a config that says "symmetric".
  absl::Status AddZeros(Grid<uint8_t> grid);

  // Takes the columns' groups from the tensor `suffix`, if there is one and it says anything new.
  absl::Status AddGroupIndices(absl::string_view suffix, bool required);

  // As in Checkpoint.
  absl::Status Read(Range rows, Range columns, QuantizedRows& out) const;
  absl::StatusOr<std::vector<int32_t>> ReadColumnOrder() const;

  int num_groups() const { return quantization.NumGroups(module.columns()); }
};

}  // namespace lockstep
