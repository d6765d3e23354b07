#include "worker/backend/cpu/kv_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include <glog/logging.h>

#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/cluster/host_memory.h"

namespace lockstep {
namespace {

// Neighbours may be growing too, so the host is asked again after each thread has taken this much.
constexpr int64_t kStrideBytes = 8 << 20;

int64_t WholeSystemPages(int64_t bytes) { return RoundUp(bytes, int64_t{getpagesize()}); }

}  // namespace

absl::StatusOr<std::unique_ptr<KvMemory>> KvMemory::Reserve(const RankPlan& rank) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  ASSIGN_OR_RETURN(Mapping cache, Mapping::Create(rank.ledger.kv_ceiling_bytes, PROT_NONE, kFlags));
  ASSIGN_OR_RETURN(Mapping swap,
                   Mapping::Create(rank.ledger.swap_bytes, PROT_READ | PROT_WRITE, kFlags));
  madvise(cache.data(), cache.size(), MADV_HUGEPAGE);
  madvise(swap.data(), swap.size(), MADV_NOHUGEPAGE);
  return std::unique_ptr<KvMemory>(
      new KvMemory(std::move(cache), std::move(swap), rank.page_bytes));
}

KvMemory::KvMemory(Mapping cache, Mapping swap, int64_t page_bytes)
    : cache_(std::move(cache)),
      swap_(std::move(swap)),
      page_bytes_(page_bytes),
      written_swap_pages_(swap_.size() / page_bytes) {}

absl::Status KvMemory::Grow(int64_t bytes, ThreadPool& pool) {
  CHECK_LE(bytes, cache_.size());
  const int64_t old_bytes = committed_bytes_;
  absl::Status status;
  while (status.ok() && committed_bytes_ < bytes) {
    if (const int64_t spare = SpareHostBytes(); spare < bytes - committed_bytes_) {
      status = absl::ResourceExhaustedError(
          absl::StrCat("the KV cache needs ", FormatBytes(bytes - committed_bytes_),
                       " more, but the host can spare ", FormatBytes(spare)));
    } else {
      status = Extend(std::min(bytes, committed_bytes_ + kStrideBytes * pool.num_threads()), pool);
    }
  }
  if (!status.ok()) Shrink(old_bytes);
  return status;
}

absl::Status KvMemory::Extend(int64_t bytes, ThreadPool& pool) {
  const int64_t begin = WholeSystemPages(committed_bytes_);
  const int64_t length = WholeSystemPages(bytes) - begin;
  if (mprotect(pages() + begin, length, PROT_READ | PROT_WRITE) != 0) {
    const char* reason = std::strerror(errno);
    return absl::ResourceExhaustedError(absl::StrCat("the system refuses ", FormatBytes(bytes),
                                                     " of KV cache (", reason,
                                                     "); raise `ulimit -d`"));
  }
  MakeResident(pages() + begin, length, pool);
  committed_bytes_ = bytes;
  return absl::OkStatus();
}

void KvMemory::Shrink(int64_t bytes) {
  CHECK_LE(bytes, committed_bytes_);
  const int64_t begin = WholeSystemPages(bytes);
  const int64_t length = WholeSystemPages(committed_bytes_.exchange(bytes)) - begin;
  PCHECK(mprotect(pages() + begin, length, PROT_NONE) == 0);
  PCHECK(madvise(pages() + begin, length, MADV_DONTNEED) == 0);
}

// A copy may overwrite what an earlier one read, so threads share out the bytes of a page, and each
// makes every copy.
void KvMemory::Copy(std::span<const PageCopy> copies, ThreadPool& pool) {
  using enum PageCopy::Route;
  constexpr int kLineBytes = 64;
  constexpr int kLinesPerThread = 256;
  if (copies.empty()) return;
  pool.RunRanges(static_cast<int>(page_bytes_ / kLineBytes), kLinesPerThread, [&](Range lines) {
    const auto part = [&](const Mapping& area, int page) {
      return area.data() + page * page_bytes_ + int64_t{lines.begin} * kLineBytes;
    };
    for (const auto& [route, from, to] : copies) {
      std::memcpy(part(route == kToSwap ? swap_ : cache_, to),
                  part(route == kFromSwap ? swap_ : cache_, from),
                  int64_t{lines.size()} * kLineBytes);
    }
  });
  for (const auto& [route, from, to] : copies) {
    if (route != kToSwap || written_swap_pages_[to]) continue;
    written_swap_pages_[to] = true;
    resident_swap_bytes_ += page_bytes_;
  }
}

}  // namespace lockstep
