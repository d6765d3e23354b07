// The layout in which the CPU multiplies a matrix: weights, and blocks of keys and values alike.
//
// Rows (outputs) are grouped into panels of 16. A panel stores column 0 of its 16 rows, then
// column 1, and so on, so a kernel reads it front to back and each vector lane sums one output in
// column order. In bf16, two neighbouring columns share a 32-bit lane, as the dot product
// instruction wants; without that instruction, a shift and a mask separate them.
#pragma once

#include "kernels/packed_matrix.h"

namespace lockstep {

// Stores dense rows, [num_rows, num_columns] of `source_dtype`, from `first_row` on. Converts to
// bf16 or fp32, but not to fp16. Leaves the padding as it is.
void PackRows(const void* source, DType source_dtype, int num_rows, int num_columns,
              const PackedMatrix& matrix, int first_row);

// Stores the first `num_rows` elements of one column of a bf16 or fp32 matrix.
void PackColumn(const float* source, int num_rows, const PackedMatrix& matrix, int column);

// Reads one row, padding included.
void UnpackRow(const PackedMatrix& matrix, int row, float* out);

}  // namespace lockstep
