#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>

#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/memory.h"

namespace lockstep::emulator {

// A context's reservations and mappings, under the rules that cuda.h gives for the calls of the
// same names. None of them waits for queued work.
//
// A GPU may run work at any time after it is queued. So work can touch a mapping only if access was
// set before the work was queued, and the mapping is still there when it runs; otherwise it
// crashes.
class VirtualMemory {
 public:
  explicit VirtualMemory(size_t granularity) : granularity_(granularity) {}

  CUresult Reserve(size_t bytes, size_t alignment, std::byte*& data);
  CUresult Free(Span range);
  CUresult Create(size_t bytes, CUmemGenericAllocationHandle& handle);
  CUresult Release(CUmemGenericAllocationHandle handle);
  CUresult Map(Span range, CUmemGenericAllocationHandle handle);
  CUresult SetAccess(Span range);
  CUresult Unmap(Span range);

  // Whether all of it is mapped, with access set.
  bool Contains(const void* data, size_t bytes) const;

  // Counts the calls of SetAccess.
  int64_t epoch() const { return epoch_; }
  // Makes accessible what had its access set by then, and nothing else.
  void ShowAsOf(int64_t epoch);

 private:
  struct Reservation {
    Reservation(size_t bytes, size_t alignment);
    Pages pages;
    Span span;
  };
  struct Allocation {
    size_t bytes;
    Charge charge;
    bool was_mapped = false;
  };
  struct Mapping {
    size_t bytes;
    Charge charge;
    int64_t epoch = 0;  // Zero until access is set.
  };

  bool IsAligned(Span range) const;
  bool HasMappingIn(Span range) const;
  // Whether it is exactly some mappings, with no gap.
  bool IsWholeMappings(Span range) const;

  const size_t granularity_;
  std::list<Reservation> reservations_;
  std::map<CUmemGenericAllocationHandle, Allocation> allocations_;
  CUmemGenericAllocationHandle last_handle_ = 0;
  std::map<std::byte*, Mapping> mappings_;
  int64_t epoch_ = 0;
  int64_t shown_epoch_ = 0;
};

}  // namespace lockstep::emulator
