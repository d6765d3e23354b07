#include "kernels/cpu/kernels.h"

namespace lockstep {

extern const CpuKernels kAvx512BFloat16Kernels;
extern const CpuKernels kAvx512Kernels;
extern const CpuKernels kAvx2Kernels;
extern const CpuKernels kPortableKernels;
extern const MatMulKernel kAvx512VnniMatMul;

std::vector<const CpuKernels*> SupportedCpuKernels() {
  std::vector<const CpuKernels*> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      // VNNI speeds up one kernel, so the others are not compiled again for it.
      const auto with_vnni = [](CpuKernels kernels, const char* name) {
        kernels.name = name;
        kernels.integer_matmul = kAvx512VnniMatMul;
        return kernels;
      };
      static const CpuKernels kBFloat16 = with_vnni(kAvx512BFloat16Kernels, "avx512_bf16");
      static const CpuKernels kVnni = with_vnni(kAvx512Kernels, "avx512_vnni");
      if (__builtin_cpu_supports("avx512bf16")) supported.push_back(&kBFloat16);
      supported.push_back(&kVnni);
    }
    supported.push_back(&kAvx512Kernels);
  }
  if (__builtin_cpu_supports("x86-64-v3")) supported.push_back(&kAvx2Kernels);
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

}  // namespace lockstep
