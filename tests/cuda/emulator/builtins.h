// CUDA C++'s built-ins, for kernels that g++ compiles. They are in the kernels' namespace, where
// they hide the functions of the same names that glibc declares.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "tests/cuda/emulator/simt.h"

// NVIDIA's empty definition would give each thread a copy of its own.
#undef __shared__

#undef __launch_bounds__
#if LOCKSTEP_MARKS_LAUNCH_BOUNDS
#define __launch_bounds__(max_threads, ...) \
  __attribute__((patchable_function_entry((max_threads), (max_threads))))
#else
#define __launch_bounds__(...)
#endif

#define threadIdx (::lockstep::emulator::position.thread)
#define blockIdx (::lockstep::emulator::position.block)
#define blockDim (::lockstep::emulator::position.block_size)
#define gridDim (::lockstep::emulator::position.grid_size)

namespace lockstep::cuda {

using emulator::Site;

inline constexpr int warpSize = 32;

// Barriers. One thread runs at a time, so fences have nothing to do.

inline void __syncthreads(Site site = Site::current()) { emulator::SyncThreads(false, site); }
inline int __syncthreads_count(int predicate, Site site = Site::current()) {
  return emulator::SyncThreads(predicate != 0, site);
}
inline int __syncthreads_or(int predicate, Site site = Site::current()) {
  return emulator::SyncThreads(predicate != 0, site) > 0;
}
inline int __syncthreads_and(int predicate, Site site = Site::current()) {
  return emulator::SyncThreads(predicate == 0, site) == 0;
}
inline void __syncwarp(unsigned mask = ~0U) { emulator::SyncWarp(mask); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

// Shuffles. The warp is cut into segments of `width` lanes.

inline int OwnLane() { return static_cast<int>(threadIdx.x % warpSize); }

template <typename T>
T ReadLane(unsigned mask, T value, int lane, Site site) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::Shuffle(mask, bits, lane, site);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize, Site site = Site::current()) {
  return ReadLane(mask, value, (OwnLane() & -width) | (lane & (width - 1)), site);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize,
                 Site site = Site::current()) {
  const int lane = OwnLane() - static_cast<int>(delta % warpSize);
  return ReadLane(mask, value, lane >= (OwnLane() & -width) ? lane : OwnLane(), site);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize,
                   Site site = Site::current()) {
  const int lane = OwnLane() + static_cast<int>(delta % warpSize);
  return ReadLane(mask, value, lane <= (OwnLane() | (width - 1)) ? lane : OwnLane(), site);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize,
                  Site site = Site::current()) {
  const int lane = OwnLane() ^ (flipped & (warpSize - 1));
  return ReadLane(mask, value, lane <= (OwnLane() | (width - 1)) ? lane : OwnLane(), site);
}

// Votes and reductions.

inline unsigned __reduce_or_sync(unsigned mask, unsigned value, Site site = Site::current()) {
  return emulator::Reduce(mask, value, [](uint32_t a, uint32_t b) { return a | b; }, site);
}

template <typename T>
T __reduce_add_sync(unsigned mask, T value, Site site = Site::current()) {
  return emulator::Reduce(mask, value, [](uint32_t a, uint32_t b) { return a + b; }, site);
}

template <typename T>
T __reduce_min_sync(unsigned mask, T value, Site site = Site::current()) {
  const auto least = [](uint32_t a, uint32_t b) -> uint32_t { return std::min<T>(a, b); };
  return emulator::Reduce(mask, value, least, site);
}

template <typename T>
T __reduce_max_sync(unsigned mask, T value, Site site = Site::current()) {
  const auto greatest = [](uint32_t a, uint32_t b) -> uint32_t { return std::max<T>(a, b); };
  return emulator::Reduce(mask, value, greatest, site);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, Site site = Site::current()) {
  return __reduce_or_sync(mask, predicate ? 1U << OwnLane() : 0, site);
}
inline int __any_sync(unsigned mask, int predicate, Site site = Site::current()) {
  return __ballot_sync(mask, predicate, site) != 0;
}
inline int __all_sync(unsigned mask, int predicate, Site site = Site::current()) {
  return __ballot_sync(mask, predicate, site) == mask;
}

// Atomics, each of which returns the old value.

template <typename T>
using Operand = std::type_identity_t<T>;

template <typename T, typename Change>
T Atomically(T* address, Change change) {
  emulator::CheckAtomic(address, sizeof(T));
  const T old = *address;
  *address = change(old);
  return old;
}

template <typename T>
T atomicAdd(T* address, Operand<T> value) {
  return Atomically(address, [&](T old) { return old + value; });
}
template <typename T>
T atomicSub(T* address, Operand<T> value) {
  return Atomically(address, [&](T old) { return old - value; });
}
template <typename T>
T atomicMin(T* address, Operand<T> value) {
  return Atomically(address, [&](T old) { return std::min(old, value); });
}
template <typename T>
T atomicMax(T* address, Operand<T> value) {
  return Atomically(address, [&](T old) { return std::max(old, value); });
}
template <typename T>
T atomicAnd(T* address, Operand<T> value) {
  return Atomically(address, [&](T old) { return old & value; });
}
template <typename T>
T atomicOr(T* address, Operand<T> value) {
  return Atomically(address, [&](T old) { return old | value; });
}
template <typename T>
T atomicExch(T* address, Operand<T> value) {
  return Atomically(address, [&](T) { return value; });
}
template <typename T>
T atomicCAS(T* address, Operand<T> expected, Operand<T> value) {
  return Atomically(address, [&](T old) { return old == expected ? value : old; });
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
  return Atomically(address, [&](unsigned old) { return old >= last ? 0 : old + 1; });
}

// Accesses with a cache hint, which exist for global memory alone.

template <typename T>
T __ldg(const T* address) {
  emulator::CheckGlobal("a load", address, sizeof(T));
  return *address;
}
template <typename T>
T __ldcg(const T* address) {
  return __ldg(address);
}
template <typename T>
void __stcg(T* address, Operand<T> value) {
  emulator::CheckGlobal("a store", address, sizeof(T));
  *address = value;
}

// Arithmetic. The fast functions are more exact here than on a GPU.

inline float __expf(float x) { return exp2f(x * std::numbers::log2e_v<float>); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

// A huge divisor gives zero, or NaN for an infinite dividend (crt/device_functions.h).
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126F ? x * (0 / y) : x / y; }

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(sin(std::numbers::pi * x));
  *cosine = static_cast<float>(cos(std::numbers::pi * x));
}

template <typename A, typename B, typename T = std::common_type_t<A, B>>
T min(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmin(a, b);
  return std::min<T>(a, b);
}

template <typename A, typename B, typename T = std::common_type_t<A, B>>
T max(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmax(a, b);
  return std::max<T>(a, b);
}

// Bits.

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(uint64_t bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __clzll(uint64_t bits) { return std::countl_zero(bits); }
inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

}  // namespace lockstep::cuda
