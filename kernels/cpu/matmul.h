#pragma once

#include <algorithm>

#include "kernels/cpu/activation.h"
#include "kernels/cpu/formats.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace lockstep {

template <typename Isa>
class MatMulKernels {
 public:
  template <typename Format>
  static void Pack(const float* values, Range columns, int token, int num_tokens,
                   const PackedMatrix& /*weight*/, void* tile) {
    for (int column = columns.begin; column < columns.end; column += kPadding) {
      const float* __restrict in = values + (column - columns.begin);
      auto* __restrict out =
          static_cast<typename Format::Input*>(tile) + TileInputIndex(num_tokens, token, column);
      for (int i = 0; i < kPadding; ++i) out[i] = Format::ToInput(in[i]);
    }
  }

  static void PackInput(const float* values, Range columns, int token, int num_tokens,
                        const PackedMatrix& weight, void* tile) {
    VisitWeightFormat<Isa>(weight.dtype, [&]<typename Format>(Format) {
      Pack<Format>(values, columns, token, num_tokens, weight, tile);
    });
  }

  static void MatMul(const MatMulTask& task) {
    VisitWeightFormat<Isa>(task.weight.dtype, [&]<typename Format>(Format) {
      for (int token = 0; token < task.num_tokens; token += Isa::kTileTokens) {
        const int num_tokens = std::min(task.num_tokens - token, Isa::kTileTokens);
        const float* input =
            static_cast<const float*>(task.input) + int64_t{token} * task.weight.columns;
        float* out = task.out + int64_t{token} * task.out_stride;
        if (task.gate.data || task.out_holds_gates) {
          GatedTile<Format>(task, input, num_tokens, out);
        } else {
          MultiplyTile<Format>(num_tokens,
                               Operands(input, task.weight, task.bias, task.first_output,
                                        task.end_output, out + task.first_output, task.out_stride));
          if (task.activation != Activation::kNone) ActivateTile(task, num_tokens, out);
        }
      }
    });
  }

 private:
  using S = Simd<Isa>;

  static TileOperands Operands(const void* input, const PackedMatrix& matrix, const float* bias,
                               int first_output, int end_output, float* out, int out_stride) {
    return {.input = input,
            .panels = matrix.data + PackedBytes(matrix.dtype, first_output, matrix.columns),
            .depth = matrix.columns,
            .num_outputs = end_output - first_output,
            .initial = bias ? bias + first_output : nullptr,
            .initial_stride = 0,
            .out = out,
            .out_stride = out_stride};
  }

  static void ActivateTile(const MatMulTask& task, int num_tokens, float* out) {
    for (int token = 0; token < num_tokens; ++token, out += task.out_stride) {
      for (int i = task.first_output; i < task.end_output; i += S::kLanes) {
        S::Store(Activate<Isa>(task.activation, S::Load(out + i)), out + i);
      }
    }
  }

  template <typename Format>
  static void GatedTile(const MatMulTask& task, const void* input, int num_tokens, float* out) {
    constexpr int kWidth = 128;
    alignas(64) float gates[Isa::kTileTokens][kWidth];
    alignas(64) float values[Isa::kTileTokens][kWidth];
    for (int first = task.first_output; first < task.end_output; first += kWidth) {
      const int end = std::min(first + kWidth, task.end_output);
      if (task.gate.data) {
        MultiplyTile<Format>(
            num_tokens, Operands(input, task.gate, task.gate_bias, first, end, gates[0], kWidth));
      }
      MultiplyTile<Format>(num_tokens,
                           Operands(input, task.weight, task.bias, first, end, values[0], kWidth));
      for (int token = 0; token < num_tokens; ++token) {
        float* row = out + int64_t{token} * task.out_stride + first;
        const float* gate = task.gate.data ? gates[token] : row;
        for (int i = 0; i < end - first; i += S::kLanes) {
          S::Store(Activate<Isa>(task.activation, S::Load(gate + i)) * S::Load(&values[token][i]),
                   row + i);
        }
      }
    }
  }
};

}  // namespace lockstep
