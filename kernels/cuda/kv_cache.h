// Where a key or a value lies in the GPU's cache, and how the bytes of a quantized one are read.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common.h"

namespace lockstep::cuda {

template <typename Element>
inline constexpr bool kIsQuantized = std::is_same_v<Element, KvByte>;

// Calls visit(T{}, Element{}) with the types of the activations and of the cache.
template <typename Visit>
void VisitKvElement(DType dtype, const KvCache& cache, Visit visit) {
  VisitElement(dtype, [&]<typename T>(T) {
    if (cache.codes != Codes::kNone) return visit(T{}, KvByte{});
    visit(T{}, T{});
  });
}

// Element 0 of the key at `position`. Its value is kBlockTokens rows further on.
template <typename Element>
LOCKSTEP_DEVICE Element* KeyOf(const KvCache& cache, int slot, int kv_head, int position) {
  const int entry = position / kBlockTokens % cache.num_entries;
  const int64_t page = cache.page_table[int64_t{slot} * cache.entries_per_slot + entry];
  const int row = kv_head * 2 * kBlockTokens + position % kBlockTokens;
  const int scales = kIsQuantized<Element> ? kv_head * int{sizeof(KvScales)} : 0;
  return reinterpret_cast<Element*>(cache.first_page + page * cache.page_bytes) +
         (row * cache.row_width + scales);
}

// The scale of that key. Its value's is kBlockTokens further on.
LOCKSTEP_DEVICE float* ScaleOf(KvByte* key, int position, int row_width) {
  const int token = position % kBlockTokens;
  return reinterpret_cast<float*>(key + (2 * kBlockTokens - token) * row_width) + token;
}

// Column `column` of a key or a value, less its scale.
template <typename Element>
LOCKSTEP_DEVICE float ReadKv(Codes codes, const Element* row, int column) {
  if constexpr (kIsQuantized<Element>) {
    const uint8_t bits = row[KvCodeIndex(column)].bits;
    const int magnitude = bits & 0x7f;
    if (codes == Codes::kFp8) return Fp8ToFloat(bits);
    return static_cast<float>(bits == magnitude ? magnitude : -magnitude);
  } else {
    return ToFloat(row[column]);
  }
}

// Makes two bf16, exactly, of the even or of the odd bytes of a word. Their seven bits become the
// lowest of a bf16's exponent and mantissa, and a product makes up for the exponent's bias.
class KvWidener {
 public:
  explicit LOCKSTEP_DEVICE KvWidener(Codes codes) : shift_(codes == Codes::kInt8 ? 8 : 4) {}

  LOCKSTEP_DEVICE uint32_t Even(uint32_t word) const { return Odd(word << 8); }
  LOCKSTEP_DEVICE uint32_t Odd(uint32_t word) const {
    constexpr uint32_t kTwoToThe120 = 0x7b807b80;
    return FmaBFloat16((word & 0x80008000) | (word & 0x7f007f00) >> shift_, kTwoToThe120, 0);
  }

  // What a result of 1 stands for. An integer is a subnormal's mantissa, so it comes out small.
  LOCKSTEP_DEVICE float unit() const { return shift_ == 8 ? 0x1p13F : 1; }

 private:
  int shift_;
};

}  // namespace lockstep::cuda
