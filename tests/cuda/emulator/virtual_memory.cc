#include "tests/cuda/emulator/virtual_memory.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/types.h"

namespace lockstep::emulator {

// The default alignment is not documented, so it is the worst here.
VirtualMemory::Reservation::Reservation(size_t bytes, size_t alignment) : pages(bytes + alignment) {
  const auto first = reinterpret_cast<uintptr_t>(pages.span().data);
  span = {pages.span().data + (RoundUp(first, std::max<size_t>(alignment, 1)) - first), bytes};
}

CUresult VirtualMemory::Reserve(size_t bytes, size_t alignment, std::byte*& data) {
  if (bytes == 0 || bytes % getpagesize() != 0 || std::popcount(alignment) > 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  data = reservations_.emplace_back(bytes, alignment).span.data;
  return CUDA_SUCCESS;
}

CUresult VirtualMemory::Free(Span range) {
  const auto matches = [&](const Reservation& reservation) {
    return reservation.span.data == range.data && reservation.span.size == range.size;
  };
  const bool freed = !HasMappingIn(range) && reservations_.remove_if(matches) == 1;
  return freed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult VirtualMemory::Create(size_t bytes, CUmemGenericAllocationHandle& handle) {
  if (!IsAligned({nullptr, bytes})) return CUDA_ERROR_INVALID_VALUE;
  Charge charge = TakeMemory("physical", bytes);
  if (!charge) return CUDA_ERROR_OUT_OF_MEMORY;
  handle = ++last_handle_;
  allocations_[handle] = {bytes, std::move(charge)};
  return CUDA_SUCCESS;
}

CUresult VirtualMemory::Release(CUmemGenericAllocationHandle handle) {
  if (allocations_.erase(handle) == 0) Fault("cuMemRelease was given a handle that is not valid");
  return CUDA_SUCCESS;
}

CUresult VirtualMemory::Map(Span range, CUmemGenericAllocationHandle handle) {
  const auto found = allocations_.find(handle);
  const bool is_reserved = std::ranges::any_of(reservations_, [&](const Reservation& reservation) {
    return reservation.span.Contains(range.data, range.size);
  });
  if (found == allocations_.end() || range.size != found->second.bytes || !IsAligned(range) ||
      !is_reserved || HasMappingIn(range)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (std::exchange(found->second.was_mapped, true))
    Fault("mapping a handle twice is not emulated");
  Poison(range);
  mappings_[range.data] = {range.size, found->second.charge};
  return CUDA_SUCCESS;
}

CUresult VirtualMemory::SetAccess(Span range) {
  if (!IsWholeMappings(range)) return CUDA_ERROR_INVALID_VALUE;
  ++epoch_;
  for (auto& [data, mapping] : mappings_) {
    if (mapping.epoch == 0 && range.Contains(data, mapping.bytes)) mapping.epoch = epoch_;
  }
  return CUDA_SUCCESS;
}

CUresult VirtualMemory::Unmap(Span range) {
  const auto found = mappings_.find(range.data);
  if (found == mappings_.end() || found->second.bytes != range.size) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Poison(range);  // Which frees the host's pages.
  mappings_.erase(found);
  return CUDA_SUCCESS;
}

bool VirtualMemory::Contains(const void* data, size_t bytes) const {
  auto* next = static_cast<std::byte*>(const_cast<void*>(data));
  const std::byte* end = next + bytes;
  do {
    const auto after = mappings_.upper_bound(next);
    if (after == mappings_.begin()) return false;
    const auto& [begin, mapping] = *std::prev(after);
    if (mapping.epoch == 0 || begin + mapping.bytes <= next) return false;
    next = begin + mapping.bytes;
  } while (next < end);
  return true;
}

void VirtualMemory::ShowAsOf(int64_t epoch) {
  if (std::exchange(shown_epoch_, epoch) == epoch) return;
  for (const auto& [data, mapping] : mappings_) {
    SetAccessible({data, mapping.bytes}, mapping.epoch != 0 && mapping.epoch <= epoch);
  }
}

bool VirtualMemory::IsAligned(Span range) const {
  return range.size > 0 &&
         (reinterpret_cast<uintptr_t>(range.data) | range.size) % granularity_ == 0;
}

bool VirtualMemory::HasMappingIn(Span range) const {
  return std::ranges::any_of(mappings_, [&](const auto& entry) {
    return entry.first < range.end() && range.data < entry.first + entry.second.bytes;
  });
}

bool VirtualMemory::IsWholeMappings(Span range) const {
  std::byte* next = range.data;
  do {
    const auto found = mappings_.find(next);
    if (found == mappings_.end()) return false;
    next += found->second.bytes;
  } while (next < range.end());
  return next == range.end();
}

}  // namespace lockstep::emulator
