// The exact product with quantized weights: each is decoded to the fp32 that QuantizedRows::Weight
// gives, and the result is that of the float kernels on those, bit for bit.
#pragma once

#include <algorithm>

#include "kernels/cpu/formats.h"
#include "kernels/cpu/quantized_matmul.h"
#include "kernels/cpu/tile.h"

namespace lockstep {

// Decodes one group of a vector of rows. kNf4 stands for both tables.
template <typename Isa, Codes kCodes>
class GroupDecoder {
 public:
  using S = Simd<Isa>;
  using Vec = typename S::Vec;
  using Bits = typename S::Bits;
  static constexpr Quantization kFormat = {kCodes};
  static constexpr int kLaneBytes = kCodes == Codes::kFp8 ? 2 : 4;
  static constexpr int kLaneColumns = kLaneBytes * 8 / kFormat.bits();

  GroupDecoder() = default;
  GroupDecoder(const PanelReader<Isa>& weights, int row, int column, int group)
      : codes_(weights.Codes(row, column, kLaneBytes)),
        table_(weights.format().codes == Codes::kNf4 ? kNf4Values.data() : kFp4Values.data()),
        scales_(weights.Scales(row, group)),
        zeros_(kFormat.is_integer() && weights.format().has_zeros
                   ? S::ToFloat(weights.template Zeros<kFormat.bits()>(row, group))
                   : S::Splat(kFormat.default_zero())) {
    if constexpr (kCodes == Codes::kFp8) scales_ *= 256;  // The exponents' biases differ by 8.
  }

  // The weights of the next kLaneColumns columns are Column(0), Column(1) and so on.
  void Advance() { codes_ += kPanelRows * kLaneBytes; }

  Vec Column(int i) const {
    if constexpr (kCodes == Codes::kFp8) {
      // By way of fp16, because a product with a subnormal fp32 costs Intel's cores 150 cycles.
      const auto both = S::template Load<typename S::Shorts>(codes_);
      const auto halves = (i == 0 ? both << 8 : both) >> 1 & static_cast<int16_t>(0xbf80);
      return S::LoadFloat16(&halves) * scales_;
    } else {
      const Bits codes = S::template Load<Bits>(codes_) >> (i % 4 * 8 + i / 4 * 4);
      if constexpr (kCodes == Codes::kNf4) return S::Lookup(table_, codes) * scales_;
      return (S::ToFloat(codes & ((1U << kFormat.bits()) - 1)) - zeros_) * scales_;
    }
  }

 private:
  const std::byte* codes_;
  const float* table_;
  Vec scales_;
  Vec zeros_;
};

template <typename Isa>
class DecodingMatMul {
 public:
  static void Multiply(const MatMulTask& task) {
    const Codes codes = task.weight.quantization.codes;
    MultiplyBySlabs<Isa, kMostTokens>(task, codes == Codes::kInt8   ? Accumulate<Codes::kInt8>
                                            : codes == Codes::kInt4 ? Accumulate<Codes::kInt4>
                                            : codes == Codes::kFp8  ? Accumulate<Codes::kFp8>
                                                                    : Accumulate<Codes::kNf4>);
  }

 private:
  using S = Simd<Isa>;
  using Vec = typename S::Vec;

  // These many tokens share the cost of decoding a piece of a slab.
  static constexpr int kMostTokens = 96;
  static constexpr int kPieceColumns = 64;
  static_assert(kMostTokens % Isa::kTileTokens == 0);

  // Calls visit(v, column, weights) for kVectors vectors of rows, over kPadding columns in order.
  template <Codes kCodes, int kVectors, typename Visit>
  [[gnu::always_inline]] static void DecodeBlock(const PanelReader<Isa>& weights, int row,
                                                 int first_column, int group, Visit visit) {
    using Decoder = GroupDecoder<Isa, kCodes>;
    Decoder decoders[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int own_row = row + v * S::kLanes;
      if (v * S::kLanes % kPanelRows == 0) {
        weights.template Prefetch<Decoder::kFormat.bits()>(own_row, first_column, group);
      }
      decoders[v] = Decoder(weights, own_row, first_column, group);
    }
#pragma GCC unroll 1
    for (int column = 0; column < kPadding; column += Decoder::kLaneColumns) {
      LOCKSTEP_UNROLL
      for (int i = 0; i < Decoder::kLaneColumns; ++i) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) visit(v, column + i, decoders[v].Column(i));
      }
      LOCKSTEP_UNROLL
      for (Decoder& decoder : decoders) decoder.Advance();
    }
  }

  template <Codes kCodes>
  static void Accumulate(const PanelReader<Isa>& shared_weights, const SlabOperands& operands) {
    const PanelReader<Isa> weights = shared_weights;  // Copies that no store can alias.
    const SlabOperands slab = operands;
    if (slab.num_tokens == 1) return AccumulateOne<kCodes>(weights, slab);

    alignas(64) float piece[kSlabRows * kPieceColumns];  // A packed fp32 matrix.
    for (int first = 0; first < weights.depth(); first += kPieceColumns) {
      const int depth = std::min(weights.depth() - first, kPieceColumns);
      weights.ForEachBlock({first, first + depth}, [&](int column, int group) {
        for (int row = 0; row < slab.num_rows; row += kPanelRows) {
          float* out = piece + row * depth + (column - first) * kPanelRows;
          DecodeBlock<kCodes, kPanelRows / S::kLanes>(
              weights, slab.first_row + row, column, group, [&](int v, int i, Vec decoded) {
                S::Store(decoded, out + i * kPanelRows + v * S::kLanes);
              });
        }
      });
      for (int token = 0; token < slab.num_tokens; token += Isa::kTileTokens) {
        const int num_tokens = std::min(slab.num_tokens - token, Isa::kTileTokens);
        MultiplyTile<WidenedFormat<Isa, DType::kFloat32>>(
            num_tokens, {.input = slab.input + int64_t{token} * weights.depth() +
                                  TileInputIndex(num_tokens, 0, first),
                         .panels = reinterpret_cast<const std::byte*>(piece),
                         .depth = depth,
                         .num_outputs = slab.num_rows,
                         .initial = slab.sums[token],
                         .initial_stride = kSlabRows,
                         .out = slab.sums[token],
                         .out_stride = kSlabRows});
      }
    }
  }

  // One token uses each weight once, straight from its register.
  template <Codes kCodes>
  static void AccumulateOne(const PanelReader<Isa>& weights, const SlabOperands& slab) {
    constexpr int kVectors = std::min(kPadding / S::kLanes, 4);
    weights.ForEachBlock({0, weights.depth()}, [&](int column, int group) {
      for (int row = 0; row < slab.num_rows; row += kVectors * S::kLanes) {
        Vec sums[kVectors];
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = S::Load(&slab.sums[0][row + v * S::kLanes]);
        DecodeBlock<kCodes, kVectors>(
            weights, slab.first_row + row, column, group, [&](int v, int i, Vec decoded) {
              sums[v] = S::Fma(S::Splat(slab.input[column + i]), decoded, sums[v]);
            });
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) S::Store(sums[v], &slab.sums[0][row + v * S::kLanes]);
      }
    });
  }
};

}  // namespace lockstep
