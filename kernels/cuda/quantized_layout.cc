#include "kernels/cuda/quantized_layout.h"

#include <cstring>

namespace lockstep::cuda {
namespace {

void PackNibbles(std::span<const uint8_t> codes, QuantizedMatrix matrix, int row) {
  for (int first = 0; first < std::ssize(codes); first += kOctetColumns) {
    uint32_t octet = 0;
    for (int i = 0; i < kOctetColumns; ++i) {
      octet |= uint32_t{codes[first + i]} << matrix.ShiftInOctet(i);
    }
    std::memcpy(matrix.codes + matrix.OctetOffset(row, first), &octet, sizeof(octet));
  }
}

void PackBytes(std::span<const uint8_t> codes, QuantizedMatrix matrix, int row) {
  for (int first = 0; first < std::ssize(codes); first += kOctetColumns) {
    std::memcpy(matrix.codes + matrix.OctetOffset(row, first), &codes[first], kOctetColumns);
  }
}

}  // namespace

QuantizedMatrix QuantizedMatrix::Of(const PackedMatrix& matrix) {
  const QuantizedSizes sizes(matrix.quantization, matrix.rows, matrix.columns);
  return {.format = matrix.quantization,
          .num_slices = matrix.columns / kSliceColumns,
          .num_groups = matrix.quantization.NumGroups(matrix.columns),
          .codes = matrix.data,
          .scales = matrix.data + sizes.codes_bytes,
          .zeros = matrix.data + sizes.codes_bytes + sizes.scales_bytes};
}

void PackQuantizedRows(const QuantizedRows& rows, const QuantizedMatrix& matrix, int first_row) {
  const Quantization& format = matrix.format;
  for (int row = 0; row < rows.num_rows(); ++row) {
    (format.bits() == 4 ? PackNibbles : PackBytes)(rows.codes(row), matrix, first_row + row);
    for (int group = 0; group < matrix.num_groups; ++group) {
      const size_t index = matrix.GroupIndex(first_row + row, group);
      StoreElement(rows.scales(row)[group], matrix.scales, format.scale_dtype, index);
      if (!format.has_zeros) continue;
      const size_t bit = index * format.bits();
      matrix.zeros[bit / 8] |= std::byte{rows.zeros(row)[group]} << bit % 8;
    }
  }
}

}  // namespace lockstep::cuda
