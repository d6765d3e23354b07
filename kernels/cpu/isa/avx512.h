#pragma once

#include <immintrin.h>

#include <cstdint>

#include "kernels/cpu/lookup_table.h"

namespace lockstep {

struct Avx512 {
  using Vec = float __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  static constexpr int kTileTokens = 12;
  static constexpr int kAccumulators = 24;

  static Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

  // Here and below, the unmasked intrinsic trips -Wmaybe-uninitialized in g++ 12; the instruction
  // is the same.
  static Vec LoadFloat16(const void* source) {
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(source)));
  }
  static Bits LoadUint16(const void* source) {
    return FromInteger(_mm512_maskz_cvtepu16_epi32(
        0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(source))));
  }
  static Bits LoadUint8(const void* source) {
    return FromInteger(
        _mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(source))));
  }
  static Bits LoadInt8(const void* source) {
    return FromInteger(
        _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(source))));
  }

  static void Lookup(const LookupTable& table, Bits codes, Vec* out) {
    const Vec values = _mm512_load_ps(table.values);
    for (int i = 0; i < 4; ++i)
      out[i] = _mm512_maskz_permutexvar_ps(0xffff, Integer(codes >> 8 * i), values);
  }

  static Bits MultiplyBytes(Bits a, Bits b) {
    return FromInteger(_mm512_maddubs_epi16(Integer(a), Integer(b)));
  }
  static Bits AddShorts(Bits a, Bits b) {
    return FromInteger(_mm512_add_epi16(Integer(a), Integer(b)));
  }
  static Bits DotShorts(Bits a, Bits b, Bits sum) {
    return sum + FromInteger(_mm512_madd_epi16(Integer(a), Integer(b)));
  }

  static void KeepInRegister(Bits& bits) { asm("" : "+v"(bits)); }

  static __m512i Integer(Bits bits) { return reinterpret_cast<__m512i>(bits); }
  static Bits FromInteger(__m512i integer) { return reinterpret_cast<Bits>(integer); }
};

}  // namespace lockstep
