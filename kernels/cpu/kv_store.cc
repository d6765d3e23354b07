#include "kernels/cpu/kv_store.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/panels.h"
#include "kernels/kv_codes.h"

namespace lockstep {
namespace {

using HeadCodes = std::array<std::byte, kMaxHeadDim>;

// Returns the scale.
float Quantize(Codes codes, const float* x, int size, HeadCodes& out) {
  uint32_t greatest = 0;
  for (int i = 0; i < size; ++i) greatest = std::max(greatest, MagnitudeBits(x[i]));
  const float scale = KvScale(codes, greatest);
  const float inverse = 1 / scale;
  for (int i = 0; i < size; ++i) out[i] = std::byte{KvCode(codes, x[i] * inverse)};
  return scale;
}

int CodeIndex(int row, int column, int num_columns) {
  return (row / kPanelRows * num_columns + column) * kPanelRows + row % kPanelRows;
}

}  // namespace

void MixChannels(int head_dim, float* x) {
  std::array<float, kMaxHeadDim> spare;
  float* in = x;
  float* out = spare.data();
  const int half = head_dim / 2;
  for (int stage = NumMixingStages(head_dim); stage > 0; --stage, std::swap(in, out)) {
    for (int pair = 0; pair < half; ++pair) MixPair(in, pair, half, out);
  }
  if (in != x) std::copy_n(in, head_dim, x);
}

void StoreKv(const KvBlockFormat& format, const float* key, const float* value, std::byte* block,
             int token) {
  const auto [dtype, head_dim, codes] = format;
  const int width = Padded(head_dim);
  std::byte* values = format.Values(block);
  if (!format.is_quantized()) {
    PackRows(key, DType::kFloat32, 1, head_dim, {block, dtype, kBlockTokens, width}, token);
    PackColumn(value, head_dim, {values, dtype, width, kBlockTokens}, token);
    return;
  }
  HeadCodes head;
  format.Scales(block).keys[token] = Quantize(codes, key, head_dim, head);
  for (int i = 0; i < head_dim; ++i) block[CodeIndex(token, i, width)] = head[i];
  format.Scales(block).values[token] = Quantize(codes, value, head_dim, head);
  for (int i = 0; i < head_dim; ++i) values[CodeIndex(i, token, kBlockTokens)] = head[i];
}

}  // namespace lockstep
