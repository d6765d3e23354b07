#pragma once

#include <cstdint>

namespace lockstep {

// A view of a row-major matrix of activations.
struct Rows {
  float* data = nullptr;
  int stride = 0;

  float* operator[](int row) const { return data + int64_t{row} * stride; }
};

// Where a row of the step stands in its sequence.
struct RowPlace {
  int slot;
  int position;
};

// The rows that make it worth handing light per-row work to another thread.
inline constexpr int kRowsPerThread = 4;

}  // namespace lockstep
