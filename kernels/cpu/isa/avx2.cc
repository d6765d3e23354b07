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
};

}  // namespace

extern constexpr CpuKernels kAvx2Kernels = MakeKernels<Avx2>("avx2");

}  // namespace lockstep
