#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/quantization.h"

namespace lockstep {

// Some rows of a quantized matrix, unpacked, on their way from a checkpoint's layout to a back
// end's.
class QuantizedRows {
 public:
  // Keeps its memory, so a loader can use one for batch after batch. The contents are unspecified.
  void Resize(int num_rows, int num_columns, int num_groups) {
    num_rows_ = num_rows;
    num_columns_ = num_columns;
    num_groups_ = num_groups;
    codes_.resize(int64_t{num_rows} * num_columns);
    scales_.resize(int64_t{num_rows} * num_groups);
    zeros_.resize(scales_.size());
  }

  int num_rows() const { return num_rows_; }
  int num_columns() const { return num_columns_; }
  int num_groups() const { return num_groups_; }

  // A byte for each code. Rows follow each other with no gap, here and below.
  std::span<uint8_t> codes(int row) { return Row(codes_, row, num_columns_); }
  std::span<const uint8_t> codes(int row) const { return Row(codes_, row, num_columns_); }

  // Each is a value that the format's scale_dtype holds exactly.
  std::span<float> scales(int row) { return Row(scales_, row, num_groups_); }
  std::span<const float> scales(int row) const { return Row(scales_, row, num_groups_); }

  // In a format without them, its default_zero().
  std::span<uint8_t> zeros(int row) { return Row(zeros_, row, num_groups_); }
  std::span<const uint8_t> zeros(int row) const { return Row(zeros_, row, num_groups_); }

  // What a code means. Only tests call it, as the reference for every kernel and loader.
  float Weight(Codes kind, int row, int column, int group) const {
    return (CodeValue(kind, codes(row)[column]) - static_cast<float>(zeros(row)[group])) *
           scales(row)[group];
  }

 private:
  static auto Row(auto& values, int64_t row, int width) -> decltype(std::span(values)) {
    return std::span(values).subspan(row * width, width);
  }

  int num_rows_ = 0;
  int num_columns_ = 0;
  int num_groups_ = 0;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  std::vector<uint8_t> zeros_;
};

}  // namespace lockstep
