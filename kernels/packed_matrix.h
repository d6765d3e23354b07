// A matrix as a back end holds it: its padding, its size and a view. The order of its elements is
// the back end's own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quantization.h"
#include "kernels/types.h"

namespace lockstep {

// Of the CPU's layout, in cpu/panels.h. The plan sizes a loader's batches by it.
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
  // Its group_size is a multiple of kPadding, and 0 only for FP8 that lies by rows on a GPU.
  Quantization quantization = {};
};

}  // namespace lockstep
