#include "kernels/cpu/integer_matmul.h"
#include "kernels/cpu/isa/avx512.h"

namespace lockstep {
namespace {

struct Avx512Vnni : Avx512 {
  static Bits DotBytes(Bits a, Bits b, Bits sum) {
    return FromInteger(_mm512_dpbusd_epi32(Integer(sum), Integer(a), Integer(b)));
  }
  static Bits DotShorts(Bits a, Bits b, Bits sum) {
    return FromInteger(_mm512_dpwssd_epi32(Integer(sum), Integer(a), Integer(b)));
  }
};

}  // namespace

extern constexpr MatMulKernel kAvx512VnniMatMul = IntegerMatMul<Avx512Vnni>::Kernel();

}  // namespace lockstep
