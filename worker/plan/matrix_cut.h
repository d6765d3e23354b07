// A rank's part of each matrix, as a back end will hold it. The ledger and the loader both ask
// here.
//
// Kernels want groups of whole 32 columns, starting at column 0. A cut that does not fall on a
// group's boundary gets smaller groups, with the scales repeated; one that does not even fall on
// such a 32 gets padding in front; groups of any other size are padded one by one. No weight
// changes.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/packed_matrix.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/plan/shard.h"

namespace lockstep {

class MatrixCut {
 public:
  static constexpr int kPaddingColumn = -1;

  MatrixCut(const ModelConfig& config, const Shard& shard, TensorId tensor);

  // Of the checkpoint's tensor. If it has a column order, columns are places in that order.
  TensorId tensor() const { return tensor_; }
  Range rows() const { return rows_; }
  Range columns() const { return columns_; }

  // Of the back end's matrix.
  int width() const { return width_; }
  const Quantization& quantization() const { return quantization_; }

  // From the back end's matrix to the checkpoint's tensor.
  int SourceColumn(int column) const;
  int SourceGroup(int group) const;

  // Whether padding comes anywhere but at the end.
  bool moves_columns() const;

  // Whether the input must be rearranged to match, and whether from other ranks' columns too.
  bool reorders_input() const { return moves_columns() || source_.column_order; }
  bool input_spans_ranks() const { return input_spans_ranks_; }

  bool StacksWith(const MatrixCut& other) const;

 private:
  TensorId tensor_;
  Range rows_;
  Range columns_;
  TensorFormat source_;
  Quantization quantization_;
  int first_column_;
  int width_;
  bool pads_groups_ = false;
  bool input_spans_ranks_ = false;
};

// Matrices of one format that take the same input, so that one matmul serves them. Each is padded.
struct MatrixStack {
  std::vector<MatrixCut> parts;
  bool has_bias = false;

  int num_rows() const;
};

inline constexpr std::array kQkvRoles = {Role::kQuery, Role::kKey, Role::kValue};

// One stack, unless their formats differ.
std::vector<MatrixStack> StackMatrices(const ModelConfig& config, const Shard& shard,
                                       std::span<const Role> roles, int layer);

// What a shard's weights take, and what they ask of the workspace: 0 where none does.
struct WeightSizes {
  WeightSizes() = default;
  WeightSizes(const ModelConfig& config, const Shard& shard, DType dtype);

  int64_t bytes = 0;
  int64_t largest_quantized = 0;  // In weights.
  int widest_quantized = 0;       // In columns, like the rest.
  int widest_reordered = 0;       // Of an input, once it is rearranged.
  int widest_shared = 0;          // Of this rank's part of an input that all ranks need.
};

}  // namespace lockstep
