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
  static Bits LoadInt8(const void* source) {
    return FromInteger(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
  }

  // Byte shuffles look up 32 codes at once; permuting floats would take two for every 8, and a
  // blend.
  static void Lookup(const LookupTable& table, Bits codes, Vec* out) {
    const Bits transpose = {0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703,
                            0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703};
    const __m256i indices = _mm256_shuffle_epi8(Integer(codes & 0x0f0f0f0f), Integer(transpose));
    const auto byte = [&](int i) {
      const __m128i bytes = _mm_load_si128(reinterpret_cast<const __m128i*>(table.bytes[i]));
      return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), indices);
    };
    const auto join = [](__m256i low_shorts, __m256i high_shorts, Vec* pair) {
      pair[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(low_shorts, high_shorts));
      pair[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(low_shorts, high_shorts));
    };
    const __m256i bytes[] = {byte(0), byte(1), byte(2), byte(3)};
    join(_mm256_unpacklo_epi8(bytes[0], bytes[1]), _mm256_unpacklo_epi8(bytes[2], bytes[3]), out);
    join(_mm256_unpackhi_epi8(bytes[0], bytes[1]), _mm256_unpackhi_epi8(bytes[2], bytes[3]),
         out + 2);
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

  static void KeepInRegister(Bits& bits) { asm("" : "+v"(bits)); }

  static __m256i Integer(Bits bits) { return reinterpret_cast<__m256i>(bits); }
  static Bits FromInteger(__m256i integer) { return reinterpret_cast<Bits>(integer); }
};

}  // namespace

extern constexpr CpuKernels kAvx2Kernels = MakeKernels<Avx2>("avx2");

}  // namespace lockstep
