#include "kernels/cpu/isa/avx512.h"

#include "kernels/cpu/make_kernels.h"

namespace lockstep {

extern constexpr CpuKernels kAvx512Kernels = MakeKernels<Avx512>("avx512");

}  // namespace lockstep
