// The ways in which checkpoints store a matrix's codes, scales and zero points.
#pragma once

#include <cstdint>
#include <functional>

#include <absl/status/status.h>

#include "kernels/types.h"
#include "worker/checkpoint/weight_files.h"

namespace lockstep {

// Copies a slice to `out`, dense and row-major. Its rows are the matrix's (the outputs) whichever
// way it is stored, and its columns are the matrix's columns or groups. Any thread may call it.
template <typename T>
using Grid = std::function<absl::Status(Range rows, Range columns, T* out)>;

enum class Direction : uint8_t { kAcross, kDown };  // Along a row of the matrix, or a column.

// Unsigned fields in the words of a two-dimensional I32 tensor, the lowest bits first.
struct Packing {
  int bits;
  Direction words;           // How words follow each other in the file.
  Direction fields;          // How fields follow each other in a word.
  bool evens_first = false;  // The fields of a word are 0, 2, 4, 6, 1, 3, 5, 7. Only kDown.
  uint32_t addend = 0;       // Is added to each word first, with carries between the fields.
};

Grid<uint8_t> PackedGrid(WeightFiles::Entry tensor, const Packing& packing);

// A byte for each weight of a tensor [rows, columns]. Signed integers become unsigned.
Grid<uint8_t> ByteGrid(WeightFiles::Entry tensor);

// Numbers of a tensor that is [rows / rows_per_number, groups], or stored kDown, [groups, rows].
// One with fewer dimensions has one group.
Grid<float> NumberGrid(WeightFiles::Entry tensor, Direction direction, int rows_per_number = 1);

}  // namespace lockstep
