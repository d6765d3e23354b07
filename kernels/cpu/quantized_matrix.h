// The layout in which the CPU holds a quantized matrix.
//
// Rows form panels of 16, as in packed_matrix.h, and a vector lane again belongs to one row. A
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

  // `column` is a multiple of 8.
  std::byte* codes(int row, int column) const {
    return codes_ + (int64_t{row} * columns_ + column * kPanelRows) * bits_ / 8;
  }
  std::byte* scales(int row, int group) const { return scales_ + Index(row, group) * scale_bytes_; }
  std::byte* zeros(int row, int group) const { return zeros_ + Index(row, group) * bits_ / 8; }

 private:
  uint64_t Index(int row, int group) const {
    return int64_t{row} * num_groups_ + group * kPanelRows;
  }

  std::byte* codes_;
  std::byte* scales_;
  std::byte* zeros_;
  uint64_t bits_;
  int columns_;
  int num_groups_;
  int scale_bytes_;
};

// Stores rows that have the matrix's columns and groups, from `first_row` on, in memory that starts
// out as zeros. Threads may store different panels at once.
void PackQuantizedRows(const QuantizedRows& rows, const PackedMatrix& matrix, int first_row);

// Reads one row's weights, padding included.
void UnpackQuantizedRow(const PackedMatrix& matrix, int row, float* out);

}  // namespace lockstep
