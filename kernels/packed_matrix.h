// The layout in which the CPU multiplies a matrix: weights, and blocks of keys and values alike.
//
// Rows (outputs) are grouped into panels of 16. A panel stores column 0 of its 16 rows, then
// column 1, and so on, so a kernel reads it front to back and each vector lane sums one output in
// column order. In bf16, two neighbouring columns share a 32-bit lane, as the dot product
// instruction wants; without that instruction, a shift and a mask separate them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quantization.h"
#include "kernels/types.h"

namespace lockstep {

inline constexpr int kPanelRows = 16;

// Both dimensions of a matrix, and every row of activations, are padded with zeros to this.
inline constexpr int kPadding = 32;

constexpr int Padded(int size) { return RoundUp(size, kPadding); }

constexpr int64_t PackedBytes(DType dtype, int rows, int columns) {
  return int64_t{Padded(rows)} * Padded(columns) * ElementBytes(dtype);
}

// A quantized matrix is its codes, then its scales, then any zero points. The order within each is
// the back end's own.
struct QuantizedSizes {
  constexpr QuantizedSizes(const Quantization& format, int rows, int columns)
      : codes_bytes(int64_t{Padded(rows)} * Padded(columns) * format.bits() / 8),
        num_scales(int64_t{Padded(rows)} * format.NumGroups(Padded(columns))),
        scales_bytes(num_scales * ElementBytes(format.scale_dtype)),
        zeros_bytes(format.has_zeros ? num_scales * format.bits() / 8 : 0) {}

  int64_t codes_bytes;
  int64_t num_scales;
  int64_t scales_bytes;
  int64_t zeros_bytes;
};

constexpr int64_t MatrixBytes(DType dtype, const Quantization& format, int rows, int columns) {
  if (!format) return PackedBytes(dtype, rows, columns);
  const QuantizedSizes sizes(format, rows, columns);
  return RoundUp<int64_t>(sizes.codes_bytes + sizes.scales_bytes + sizes.zeros_bytes, 128);
}

// A view. `rows` and `columns` include the padding.
struct PackedMatrix {
  std::byte* data = nullptr;
  DType dtype = DType::kBFloat16;  // What its weights are, or would be if they were not quantized.
  int rows = 0;
  int columns = 0;
  Quantization quantization = {};  // Its group_size is a positive multiple of kPadding.
};

// Stores dense rows, [num_rows, num_columns] of `source_dtype`, from `first_row` on. Converts to
// bf16 or fp32, but not to fp16. Leaves the padding as it is.
void PackRows(const void* source, DType source_dtype, int num_rows, int num_columns,
              const PackedMatrix& matrix, int first_row);

// Stores the first `num_rows` elements of one column of a bf16 or fp32 matrix.
void PackColumn(const float* source, int num_rows, const PackedMatrix& matrix, int column);

// Reads one row, padding included.
void UnpackRow(const PackedMatrix& matrix, int row, float* out);

}  // namespace lockstep
