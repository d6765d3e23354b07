#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/base/arena.h"
#include "worker/base/thread_pool.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/step_plan.h"

namespace lockstep {

// The memory of a rank's KV pages, and of its swap space.
//
// The cache has addresses for its ceiling. The committed part is resident, and the rest is
// inaccessible, so that no huge page reaches into it and a stray access faults. One thread may
// resize it while another runs steps.
class KvMemory {
 public:
  // Nothing is committed yet.
  static absl::StatusOr<std::unique_ptr<KvMemory>> Reserve(const RankPlan& rank);

  std::byte* pages() const { return cache_.data(); }
  int64_t committed_bytes() const { return committed_bytes_; }

  // Swap space becomes resident as it is written.
  int64_t resident_swap_bytes() const { return resident_swap_bytes_; }

  // As RankMemory's GrowKv and ShrinkKv.
  absl::Status Grow(int64_t bytes, ThreadPool& pool);
  void Shrink(int64_t bytes);

  // With the effect of making them in order.
  void Copy(std::span<const PageCopy> copies, ThreadPool& pool);

 private:
  KvMemory(Mapping cache, Mapping swap, int64_t page_bytes);
  absl::Status Extend(int64_t bytes, ThreadPool& pool);

  const Mapping cache_;
  const Mapping swap_;
  const int64_t page_bytes_;
  std::atomic<int64_t> committed_bytes_ = 0;
  std::vector<bool> written_swap_pages_;
  std::atomic<int64_t> resident_swap_bytes_ = 0;
};

}  // namespace lockstep
