// How the blocks of each KV format feed the inner loop.
#pragma once

#include <bit>
#include <cstddef>

#include "kernels/cpu/formats.h"
#include "kernels/cpu/tile.h"
#include "kernels/kv_block.h"

namespace lockstep {

// Widens each code to fp32. Its scale is left for the scores or the weights, which are fewer.
template <typename Isa, Codes kCodes>
struct KvCodeFormat : WidenedFormat<Isa, DType::kFloat32> {
  using Vec = typename Isa::Vec;
  static constexpr int kWeightBytes = 1;

  static Vec LoadWeights(const std::byte* pair, int lane, int step) {
    const auto codes = Isa::LoadInt8(pair + step * kPanelRows + lane);
    if constexpr (kCodes == Codes::kInt8) {
      return Simd<Isa>::ToFloat(codes);
    } else {
      // The extended sign reaches a float's. The product moves the exponent's bias from 7 to 127.
      return std::bit_cast<Vec>(codes << 20 & 0x87f00000) * 0x1p120F;
    }
  }
};

using TileMultiplier = void (*)(int num_tokens, const TileOperands& tile);

template <typename Isa>
TileMultiplier MultiplierFor(const KvBlockFormat& format) {
  if (format.codes == Codes::kInt8) return MultiplyTile<KvCodeFormat<Isa, Codes::kInt8>>;
  if (format.codes == Codes::kFp8) return MultiplyTile<KvCodeFormat<Isa, Codes::kFp8>>;
  if (format.dtype == DType::kFloat32) return MultiplyTile<WidenedFormat<Isa, DType::kFloat32>>;
  return MultiplyTile<WidenedFormat<Isa, DType::kBFloat16>>;
}

}  // namespace lockstep
