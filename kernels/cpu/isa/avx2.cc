#include <immintrin.h>

#include "kernels/cpu/make_kernels.h"

namespace lockstep {
namespace {

struct Avx2 {
  using Vec = float __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  static constexpr int kTileTokens = 6;
  static constexpr int kAccumulators = 12;

  static Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

  static Vec LoadFloat16(const void* source) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
  }
  static Bits LoadUint16(const void* source) {
    return FromInteger(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
  }
  static Bits LoadUint8(const void* source) {
    return FromInteger(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
  }

  static Vec Lookup(const float* table, Bits indices) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), Integer(indices)),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), Integer(indices)),
                            std::bit_cast<Vec>(indices << 28));
  }

  static Bits MultiplyBytes(Bits a, Bits b) {
    return FromInteger(_mm256_maddubs_epi16(Integer(a), Integer(b)));
  }
  static Bits AddShorts(Bits a, Bits b) {
    return FromInteger(_mm256_add_epi16(Integer(a), Integer(b)));
  }
  static Bits DotShorts(Bits a, Bits b, Bits sum) {
    return sum + FromInteger(_mm256_madd_epi16(Integer(a), Integer(b)));
  }

  static __m256i Integer(Bits bits) { return reinterpret_cast<__m256i>(bits); }
  static Bits FromInteger(__m256i integer) { return reinterpret_cast<Bits>(integer); }
};

}  // namespace

extern constexpr CpuKernels kAvx2Kernels = MakeKernels<Avx2>("avx2");

}  // namespace lockstep
