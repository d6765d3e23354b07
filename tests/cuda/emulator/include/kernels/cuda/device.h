// Takes the place of the header of the same name, which says what each function does.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "kernels/types.h"
#include "tests/cuda/emulator/builtins.h"
#include "tests/cuda/emulator/simt.h"

#define LOCKSTEP_DEVICE inline

namespace lockstep::cuda {

template <typename Params>
void Launch(void (*kernel)(Params), dim3 grid, int num_threads, size_t shared_bytes,
            cudaStream_t stream, Params params) {
  static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= 4096);
  emulator::LaunchKernel(reinterpret_cast<const void*>(kernel),
                         {[=] { kernel(params); }, grid, num_threads, shared_bytes}, stream);
}

template <typename T>
T& SharedMemory() {
  return *reinterpret_cast<T*>(emulator::SharedMemory());
}

// cvt gives one NaN for all.
inline uint32_t PackBFloat16(float low, float high) {
  const auto round = [](float x) -> uint32_t { return isnan(x) ? 0x7fff : FloatToBFloat16(x); };
  return round(low) | round(high) << 16;
}

inline uint4 LoadStreaming(const void* source) { return __ldg(static_cast<const uint4*>(source)); }

inline void Mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                Site site = Site::current()) {
  emulator::Mma(sums, a, b0, b1, site);
}

inline uint32_t SharedAddress(const void* pointer) {
  emulator::CheckShared("cvta", pointer, 1);
  return static_cast<const std::byte*>(pointer) - emulator::SharedMemory();
}

inline void LoadMatrices(uint32_t (&out)[4], const void* row, Site site = Site::current()) {
  emulator::LoadMatrices(out, row, false, site);
}

inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* row,
                                   Site site = Site::current()) {
  emulator::LoadMatrices(out, row, true, site);
}

inline void CopyAsync(void* target, const void* source, bool valid) {
  if (valid) emulator::CheckGlobal("cp.async", source, sizeof(uint4));
  emulator::CopyAsync(target, valid ? source : nullptr);
}

inline void CommitCopies() { emulator::CommitCopies(); }

template <int kPending>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

}  // namespace lockstep::cuda
