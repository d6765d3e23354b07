// One build of the emulator serves programs with and without ASan: these are null in the latter.
#pragma once

#include <cstddef>

extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* data, size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* data, size_t bytes);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** stack, size_t* bytes);
}

namespace lockstep::emulator {

inline bool HasAsan() { return &__asan_poison_memory_region != nullptr; }

inline void ForbidAccess(const std::byte* begin, const std::byte* end) {
  if (HasAsan()) __asan_poison_memory_region(begin, end - begin);
}

inline void AllowAccess(const std::byte* begin, const std::byte* end) {
  if (HasAsan()) __asan_unpoison_memory_region(begin, end - begin);
}

}  // namespace lockstep::emulator
