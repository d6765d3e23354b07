#pragma once

#include <immintrin.h>

#include <cstdint>

namespace lockstep {

struct Avx512 {
  using Vec = float __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  static constexpr int kTileTokens = 12;
  static constexpr int kAccumulators = 24;

  static Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

  // The unmasked intrinsic trips -Wmaybe-uninitialized in g++ 12; the instruction is the same.
  static Vec LoadFloat16(const void* source) {
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(source)));
  }
};

}  // namespace lockstep
