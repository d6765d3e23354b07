#include "kernels/cpu/isa/portable.h"

#include "kernels/cpu/make_kernels.h"

namespace lockstep {

extern constexpr CpuKernels kPortableKernels = MakeKernels<Portable>("portable");

}  // namespace lockstep
