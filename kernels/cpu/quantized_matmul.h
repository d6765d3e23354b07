// What the two products with quantized weights share: reading panels, and finishing their sums.
#pragma once

#include <algorithm>

#include "kernels/cpu/activation.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantized_matrix.h"
#include "kernels/cpu/vector.h"

namespace lockstep {

// Outputs are summed this many at a time: four panels, since a core reads several streams faster
// than one.
inline constexpr int kSlabRows = 4 * kPanelRows;

// Some tokens times a slab of rows. The sums stay in the first-level cache.
struct SlabOperands {
  const float* input;  // Tiles, back to back.
  int num_tokens;
  int first_row;
  int num_rows;              // kSlabRows, or kPadding at the end.
  float (*sums)[kSlabRows];  // To add to.
};

// Reads a quantized matrix by vectors of rows, starting at a `row` that is a multiple of kLanes.
template <typename Isa>
class PanelReader {
 public:
  using S = Simd<Isa>;
  using Vec = typename S::Vec;
  using Bits = typename S::Bits;

  explicit PanelReader(const PackedMatrix& matrix)
      : layout_(matrix), format_(matrix.quantization), depth_(matrix.columns) {}

  const Quantization& format() const { return format_; }
  int depth() const { return depth_; }

  const std::byte* Codes(int row, int column, int lane_bytes) const {
    return layout_.codes(Panel(row), column) + Lane(row) * lane_bytes;
  }

  Vec Scales(int row, int group) const {
    const std::byte* scales = layout_.scales(Panel(row), group);
    if (format_.scale_dtype == DType::kBFloat16) {
      return std::bit_cast<Vec>(S::LoadUint16(scales + Lane(row) * 2) << 16);
    }
    return format_.scale_dtype == DType::kFloat16 ? S::LoadFloat16(scales + Lane(row) * 2)
                                                  : S::Load(scales + Lane(row) * 4);
  }

  // For a format that has them.
  template <int kBits>
  Bits Zeros(int row, int group) const {
    const std::byte* zeros = layout_.zeros(Panel(row), group);
    if constexpr (kBits == 8) return S::LoadUint8(zeros + Lane(row));
    static constexpr uint32_t kShifts[] = {0,  0,  4,  4,  8,  8,  12, 12,
                                           16, 16, 20, 20, 24, 24, 28, 28};
    const auto both_words = typename S::Pairs{} + S::template Load<uint64_t>(zeros);
    return std::bit_cast<Bits>(both_words) >> S::template Load<Bits>(kShifts + Lane(row)) & 15;
  }

  // Asks for what comes some way after the kPadding columns of a panel that are about to be read.
  // Panels are short, so past the end of one that is the start of its place in the next slab.
  template <int kBits>
  void Prefetch(int row, int column, int group) const {
    constexpr int kAheadColumns = 1024 * 8 / (kBits * kPanelRows);
    const int ahead = column + kAheadColumns;
    const std::byte* codes =
        ahead < depth_ ? layout_.codes(row, ahead) : layout_.codes(row + kSlabRows, ahead - depth_);
    LOCKSTEP_UNROLL
    for (int line = 0; line < kBits; ++line) __builtin_prefetch(codes + line * 64);
    __builtin_prefetch(layout_.scales(row + kSlabRows, group));
    if (format_.has_zeros) __builtin_prefetch(layout_.zeros(row + kSlabRows, group));
  }

  // Calls visit(column, group) for each kPadding columns of a range.
  template <typename Visit>
  [[gnu::always_inline]] void ForEachBlock(Range columns, Visit visit) const {
    int group = columns.begin / format_.group_size;
    for (int column = columns.begin; column < columns.end; column += kPadding) {
      if (column == (group + 1) * format_.group_size) ++group;
      visit(column, group);
    }
  }

 private:
  static int Lane(int row) { return S::kLanes == kPanelRows ? 0 : row & (kPanelRows - 1); }
  static int Panel(int row) { return row - Lane(row); }

  QuantizedLayout layout_;
  Quantization format_;
  int depth_;
};

// A matmul, from a function that adds to a slab's sums for at most kMostTokens.
template <typename Isa, int kMostTokens>
void MultiplyBySlabs(const MatMulTask& task,
                     void (*accumulate)(const PanelReader<Isa>&, const SlabOperands&)) {
  using S = Simd<Isa>;
  alignas(64) float sums[kMostTokens][kSlabRows];
  const auto multiply = [&](const PackedMatrix& matrix, const float* bias, bool out_holds_gates,
                            int first_token) {
    const PanelReader<Isa> weights(matrix);
    const int num_tokens = std::min(task.num_tokens - first_token, kMostTokens);
    const float* input =
        static_cast<const float*>(task.input) + int64_t{first_token} * matrix.columns;
    for (int first = task.first_output; first < task.end_output; first += kSlabRows) {
      const int num_rows = std::min(task.end_output - first, kSlabRows);
      for (int token = 0; token < num_tokens; ++token) {
        for (int i = 0; i < num_rows; i += S::kLanes) {
          S::Store(bias ? S::Load(bias + first + i) : S::Splat(0), &sums[token][i]);
        }
      }
      accumulate(weights, {input, num_tokens, first, num_rows, sums});
      for (int token = 0; token < num_tokens; ++token) {
        float* out = task.out + int64_t{first_token + token} * task.out_stride + first;
        for (int i = 0; i < num_rows; i += S::kLanes) {
          auto value = S::Load(&sums[token][i]);
          if (out_holds_gates) value *= Activate<Isa>(task.activation, S::Load(out + i));
          S::Store(value, out + i);
        }
      }
    }
  };
  for (int token = 0; token < task.num_tokens; token += kMostTokens) {
    if (task.gate.data) multiply(task.gate, task.gate_bias, false, token);
    multiply(task.weight, task.bias, task.gate.data || task.out_holds_gates, token);
  }
}

}  // namespace lockstep
