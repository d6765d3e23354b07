// The exact product with quantized weights: each is decoded to the fp32 that QuantizedRows::Weight
// gives, and the result is that of the float kernels on those, bit for bit.
#pragma once

#include <algorithm>

#include "kernels/cpu/formats.h"
#include "kernels/cpu/lookup_table.h"
#include "kernels/cpu/quantized_matmul.h"
#include "kernels/cpu/tile.h"

namespace lockstep {

inline constexpr LookupTable kNf4Table(kNf4Values);
inline constexpr LookupTable kFp4Table(kFp4Values);

// Decodes one block of a vector of rows. kNf4 stands for both tables.
template <typename Isa, Codes kCodes>
class BlockDecoder {
 public:
  using S = Simd<Isa>;
  using Vec = typename S::Vec;
  using Bits = typename S::Bits;
  static constexpr Quantization kFormat = {kCodes};
  using Reader = BlockReader<Isa, kFormat.bits()>;

  BlockDecoder() = default;
  BlockDecoder(const Reader& weights, int row)
      : codes_(weights.Codes(row, kLaneBytes)),
        table_(weights.format().codes == Codes::kNf4 ? &kNf4Table : &kFp4Table),
        scales_(weights.Scales(row)),
        zeros_(kFormat.is_integer() && weights.format().has_zeros
                   ? S::ToFloat(weights.Zeros(row))
                   : S::Splat(kFormat.default_zero())) {
    if constexpr (kCodes == Codes::kFp8) scales_ *= 256;  // The exponents' biases differ by 8.
  }

  // The weights of four columns, from `first`, a multiple of 4.
  void Decode(int first, Vec* out) const {
    if constexpr (kCodes == Codes::kFp8) {
      // By way of fp16, because a product with a subnormal fp32 is very slow on Intel's cores.
      LOCKSTEP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto both =
            S::template Load<typename S::Shorts>(codes_ + (first + i / 2 * 2) * kPanelRows);
        const auto halves = (i % 2 == 0 ? both << 8 : both) >> 1 & static_cast<int16_t>(0xbf80);
        out[i] = S::LoadFloat16(&halves);
      }
    } else {
      const Bits codes =
          kFormat.bits() == 8
              ? S::template Load<Bits>(codes_ + first * kPanelRows)
              : S::template Load<Bits>(codes_ + (first >> 3) * 4 * kPanelRows) >> (first & 4);
      if constexpr (kCodes == Codes::kNf4) {
        S::Lookup(*table_, codes, out);
      } else {
        constexpr uint32_t kMask = (1 << kFormat.bits()) - 1;
        LOCKSTEP_UNROLL
        for (int i = 0; i < 4; ++i) out[i] = S::ToFloat(codes >> 8 * i & kMask) - zeros_;
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4; ++i) out[i] *= scales_;
  }

 private:
  static constexpr int kLaneBytes = kCodes == Codes::kFp8 ? 2 : 4;

  const std::byte* codes_;
  const LookupTable* table_;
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

  template <Codes kCodes>
  using Reader = typename BlockDecoder<Isa, kCodes>::Reader;

  // Calls visit(v, column, weights) for kVectors vectors of rows, over a block's columns in order.
  template <Codes kCodes, int kVectors, typename Visit>
  static void DecodeBlock(const Reader<kCodes>& weights, int row, Visit visit) {
    using Decoder = BlockDecoder<Isa, kCodes>;
    Decoder decoders[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v, row += S::kLanes) {
      weights.Prefetch(row);
      decoders[v] = Decoder(weights, row);
    }
#pragma GCC unroll 1
    for (int octet = 0; octet < kPadding / 8; ++octet) {
      LOCKSTEP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int column = 8 * octet + 4 * half;
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Vec decoded[4];
          decoders[v].Decode(column, decoded);
          LOCKSTEP_UNROLL
          for (int i = 0; i < 4; ++i) visit(v, column + i, decoded[i]);
        }
      }
    }
  }

  template <Codes kCodes>
  static void Accumulate(const Slab& slab) {
    if (slab.num_tokens == 1) return AccumulateOne<kCodes>(slab);
    alignas(64) float piece[kSlabRows * kPieceColumns];  // A packed fp32 matrix.
    for (Reader<kCodes> weights(slab); !weights.done();) {
      const int first = weights.column();
      const int depth = std::min(slab.matrix.columns - first, kPieceColumns);
      weights = DecodePiece<kCodes>(weights, slab.num_rows, depth, piece);
      for (int token = 0; token < slab.num_tokens; token += Isa::kTileTokens) {
        const int num_tokens = std::min(slab.num_tokens - token, Isa::kTileTokens);
        MultiplyTile<WidenedFormat<Isa, DType::kFloat32>>(
            num_tokens, {.input = slab.input + int64_t{token} * slab.matrix.columns +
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

  // Returns the reader, `depth` columns on.
  template <Codes kCodes>
  [[gnu::flatten]] static Reader<kCodes> DecodePiece(Reader<kCodes> weights, int num_rows,
                                                     int depth, float* piece) {
    for (int column = 0; column < depth; column += kPadding, weights.Next()) {
      for (int row = 0; row < num_rows; row += kPanelRows) {
        float* out = piece + row * depth + column * kPanelRows;
        DecodeBlock<kCodes, kPanelRows / S::kLanes>(weights, row, [&](int v, int i, Vec decoded) {
          S::Store(decoded, out + i * kPanelRows + v * S::kLanes);
        });
      }
    }
    return weights;
  }

  // One token uses each weight once, straight from its register.
  template <Codes kCodes>
  [[gnu::flatten]] static void AccumulateOne(const Slab& operands) {
    constexpr int kVectors = std::min(kPadding / S::kLanes, 4);
    const Slab slab = operands;  // A copy that no store can alias.
    for (Reader<kCodes> weights(slab); !weights.done(); weights.Next()) {
      const float* input = slab.input + weights.column();
      for (int row = 0; row < slab.num_rows; row += kVectors * S::kLanes) {
        Vec sums[kVectors];
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = S::Load(&slab.sums[0][row + v * S::kLanes]);
        DecodeBlock<kCodes, kVectors>(weights, row, [&](int v, int i, Vec decoded) {
          sums[v] = S::Fma(S::Splat(input[i]), decoded, sums[v]);
        });
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) S::Store(sums[v], &slab.sums[0][row + v * S::kLanes]);
      }
    }
  }
};

}  // namespace lockstep
