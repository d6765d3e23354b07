#include "kernels/cpu/panels.h"

#include <cstring>

namespace lockstep {
namespace {

int64_t ElementIndex(const PackedMatrix& matrix, int row, int column) {
  const int lane = row % kPanelRows;
  const int64_t panel = int64_t{row - lane} * matrix.columns;
  if (matrix.dtype != DType::kBFloat16) return panel + column * kPanelRows + lane;
  return panel + (column & ~1) * kPanelRows + lane * 2 + (column & 1);
}

void Store(float value, const PackedMatrix& matrix, int row, int column) {
  StoreElement(value, matrix.data, matrix.dtype, ElementIndex(matrix, row, column));
}

// Spreads a row over its lane of a panel.
template <int kLaneBytes>
void CopyToLane(const std::byte* row, int row_bytes, std::byte* lane) {
  for (; row_bytes >= kLaneBytes; row_bytes -= kLaneBytes) {
    std::memcpy(lane, row, kLaneBytes);
    row += kLaneBytes;
    lane += kLaneBytes * kPanelRows;
  }
  std::memcpy(lane, row, row_bytes);
}

}  // namespace

void PackRows(const void* source, DType source_dtype, int num_rows, int num_columns,
              const PackedMatrix& matrix, int first_row) {
  const int row_bytes = num_columns * ElementBytes(source_dtype);
  const auto* values = static_cast<const std::byte*>(source);
  for (int row = first_row; row < first_row + num_rows; ++row, values += row_bytes) {
    if (source_dtype == matrix.dtype) {
      const auto copy = matrix.dtype == DType::kFloat16 ? CopyToLane<2> : CopyToLane<4>;
      copy(values, row_bytes,
           matrix.data + ElementIndex(matrix, row, 0) * ElementBytes(matrix.dtype));
    } else {
      for (int column = 0; column < num_columns; ++column) {
        Store(ElementToFloat(values, source_dtype, column), matrix, row, column);
      }
    }
  }
}

void PackColumn(const float* source, int num_rows, const PackedMatrix& matrix, int column) {
  for (int row = 0; row < num_rows; ++row) Store(source[row], matrix, row, column);
}

void UnpackRow(const PackedMatrix& matrix, int row, float* out) {
  for (int column = 0; column < matrix.columns; ++column) {
    out[column] = ElementToFloat(matrix.data, matrix.dtype, ElementIndex(matrix, row, column));
  }
}

}  // namespace lockstep
