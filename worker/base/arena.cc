#include "worker/base/arena.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include <glog/logging.h>

#include "worker/base/sizes.h"
#include "worker/base/status.h"

namespace lockstep {

absl::StatusOr<Arena> Arena::Reserve(int64_t bytes) {
  ASSIGN_OR_RETURN(Arena arena, Map(MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, bytes));
  madvise(arena.memory_.get(), bytes, MADV_HUGEPAGE);
  return arena;
}

absl::StatusOr<Arena> Arena::Share(int fd, int64_t bytes) { return Map(MAP_SHARED, fd, bytes); }

absl::StatusOr<Arena> Arena::Map(int flags, int fd, int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (memory == MAP_FAILED) {
    const char* reason = std::strerror(errno);
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot map ", FormatBytes(bytes), ": ", reason,
                     "; raise `ulimit -v`, or lower --kv-cache-memory-bytes"));
  }
  return Arena(static_cast<std::byte*>(memory), bytes);
}

void Arena::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

std::byte* Arena::TakeBytes(int64_t bytes) {
  CHECK_LE(bytes, bytes_left()) << "an allocation is missing from the plan";
  return memory_.get() + std::exchange(bytes_taken_, bytes_taken_ + Footprint(bytes));
}

}  // namespace lockstep
