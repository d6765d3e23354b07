#pragma once

#include <algorithm>

#include "kernels/cpu/formats.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace lockstep {

template <typename Isa>
class MatMulKernels {
 public:
  static void PackInput(const float* const* rows, int num_tokens, const PackedMatrix& weight,
                        void* tile) {
    VisitWeightFormat<Isa>(weight.dtype, [&]<typename Format>(Format) {
      const int depth = weight.columns;
      for (int token = 0; token < num_tokens; ++token) {
        for (int column = 0; column < depth; column += kPadding) {
          const float* __restrict in = rows[token] + column;
          auto* __restrict out = static_cast<typename Format::Input*>(tile) +
                                 TileInputIndex(num_tokens, token, column);
          for (int i = 0; i < kPadding; ++i) out[i] = Format::ToInput(in[i]);
        }
      }
    });
  }

  static void MatMul(const MatMulTask& task) {
    VisitWeightFormat<Isa>(task.weight.dtype, [&]<typename Format>(Format) {
      for (int token = 0; token < task.num_tokens; token += Isa::kTileTokens) {
        const int num_tokens = std::min(task.num_tokens - token, Isa::kTileTokens);
        const float* input =
            static_cast<const float*>(task.input) + int64_t{token} * task.weight.columns;
        float* out = task.out + int64_t{token} * task.out_stride;
        if (task.gate.data) {
          GatedTile<Format>(task, input, num_tokens, out);
        } else {
          MultiplyTile<Format>(num_tokens,
                               Operands(input, task.weight, task.bias, task.first_output,
                                        task.end_output, out + task.first_output, task.out_stride));
        }
      }
    });
  }

 private:
  using S = Simd<Isa>;
  using Vec = typename S::Vec;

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

  // Both activations are x * sigmoid(something), since 1 + tanh(u) = 2 * sigmoid(2u).
  static Vec Activate(Activation activation, Vec x) {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
    const Vec argument = activation == Activation::kSilu
                             ? x
                             : kTwiceRootOfTwoOverPi * S::Fma(0.044715F * x * x, x, x);
    return x / (1.0F + S::Exp(-argument));
  }

  template <typename Format>
  static void GatedTile(const MatMulTask& task, const void* input, int num_tokens, float* out) {
    constexpr int kWidth = 128;
    alignas(64) float gates[Isa::kTileTokens][kWidth];
    alignas(64) float values[Isa::kTileTokens][kWidth];
    for (int first = task.first_output; first < task.end_output; first += kWidth) {
      const int end = std::min(first + kWidth, task.end_output);
      MultiplyTile<Format>(
          num_tokens, Operands(input, task.gate, task.gate_bias, first, end, gates[0], kWidth));
      MultiplyTile<Format>(num_tokens,
                           Operands(input, task.weight, task.bias, first, end, values[0], kWidth));
      for (int token = 0; token < num_tokens; ++token) {
        for (int i = 0; i < end - first; i += S::kLanes) {
          const Vec gate = Activate(task.activation, S::Load(&gates[token][i]));
          S::Store(gate * S::Load(&values[token][i]),
                   out + int64_t{token} * task.out_stride + first + i);
        }
      }
    }
  }
};

}  // namespace lockstep
