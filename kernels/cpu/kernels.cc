#include "kernels/cpu/kernels.h"

namespace lockstep {

extern const CpuKernels kAvx512BFloat16Kernels;
extern const CpuKernels kAvx512Kernels;
extern const CpuKernels kAvx2Kernels;
extern const CpuKernels kPortableKernels;

std::vector<const CpuKernels*> SupportedCpuKernels() {
  std::vector<const CpuKernels*> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4")) {
    if (__builtin_cpu_supports("avx512bf16")) supported.push_back(&kAvx512BFloat16Kernels);
    supported.push_back(&kAvx512Kernels);
  }
  if (__builtin_cpu_supports("x86-64-v3")) supported.push_back(&kAvx2Kernels);
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

}  // namespace lockstep
