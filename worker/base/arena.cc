#include "worker/base/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include <glog/logging.h>

#include "worker/base/pulse.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/base/thread_pool.h"

namespace lockstep {

absl::StatusOr<Mapping> Mapping::Create(int64_t bytes, int protection, int flags, int fd) {
  void* memory = bytes == 0 ? nullptr : mmap(nullptr, bytes, protection, flags, fd, 0);
  if (memory == MAP_FAILED) {
    const char* reason = std::strerror(errno);
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot map ", FormatBytes(bytes), ": ", reason,
                     "; raise `ulimit -v`, or lower --kv-cache-memory-bytes"));
  }
  return Mapping(static_cast<std::byte*>(memory), bytes);
}

void Mapping::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

void MakeResident(std::byte* pages, int64_t bytes, ThreadPool& pool) {
  constexpr int kPagesPerThread = 512;  // A huge page.
  const int64_t page_bytes = getpagesize();
  pool.RunRanges(static_cast<int>(CeilDiv(bytes, page_bytes)), kPagesPerThread, [&](Range range) {
    for (int page = range.begin; page < range.end; ++page) {
      pages[page * page_bytes] = std::byte{0};
      process_pulse.Beat();
    }
  });
}

absl::StatusOr<Arena> Arena::Allocate(int64_t bytes, ThreadPool& pool) {
  ASSIGN_OR_RETURN(Mapping memory,
                   Mapping::Create(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS));
  madvise(memory.data(), bytes, MADV_HUGEPAGE);
  MakeResident(memory.data(), bytes, pool);
  return Arena(std::move(memory));
}

absl::StatusOr<Arena> Arena::Share(int fd, int64_t bytes) {
  ASSIGN_OR_RETURN(Mapping memory,
                   Mapping::Create(bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd));
  return Arena(std::move(memory));
}

std::byte* Arena::TakeBytes(int64_t bytes) {
  CHECK_LE(bytes, bytes_left()) << "an allocation is missing from the plan";
  return memory_.data() + std::exchange(bytes_taken_, bytes_taken_ + Footprint(bytes));
}

}  // namespace lockstep
