// The layout in which the CPU holds a quantized matrix.
//
// Rows form panels of 16, as in panels.h, and a vector lane again belongs to one row. A
// panel's codes are a run of vectors, in each of which a lane holds a few neighbouring columns:
//
//   int8        32 bits: four columns, as the integer dot product wants them
//   four bits   32 bits: four columns in the low nibbles, and the next four in the high ones
//   FP8         16 bits: two columns, each a shift away from an fp16
//
// Scales and zero points are [panel][group][row of the panel], except that 4-bit zero points are
// two 32-bit words, of the even rows and of the odd ones.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/packed_matrix.h"

namespace lockstep {

class QuantizedRows;

// Where a matrix's parts are. A `row` is the first of its panel.
class QuantizedLayout {
 public:
  explicit QuantizedLayout(const PackedMatrix& matrix);

  int64_t row_codes_bytes() const { return row_codes_bytes_; }
  int64_t row_scales_bytes() const { return num_groups_ * scale_bytes_; }
  int64_t panel_zeros_bytes() const { return num_groups_ * group_zeros_bytes_; }

  std::byte* codes(int row) const { return codes_ + row * row_codes_bytes_; }
  std::byte* scales(int row, int group) const {
    return scales_ + row * row_scales_bytes() + group * kPanelRows * scale_bytes_;
  }
  std::byte* zeros(int row, int group) const {
    return zeros_ + row / kPanelRows * panel_zeros_bytes() + group * group_zeros_bytes_;
  }

 private:
  std::byte* codes_;
  std::byte* scales_;
  std::byte* zeros_;
  int64_t row_codes_bytes_;
  int64_t num_groups_;
  int64_t scale_bytes_;
  int64_t group_zeros_bytes_;
};

// Stores rows that have the matrix's columns and groups, from `first_row` on, in memory that starts
// out as zeros. Threads may store different panels at once.
void PackQuantizedRows(const QuantizedRows& rows, const PackedMatrix& matrix, int first_row);

// Reads one row's weights, padding included.
void UnpackQuantizedRow(const PackedMatrix& matrix, int row, float* out);

}  // namespace lockstep
