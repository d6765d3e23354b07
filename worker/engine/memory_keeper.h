#pragma once

#include <thread>

#include <absl/base/thread_annotations.h>
#include <absl/synchronization/mutex.h>

#include "worker/backend/backend.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/ledger.h"

namespace lockstep {

struct MemoryReport {
  int num_kv_pages;
  bool is_resizing;
  MeasuredMemory measured;
};

// A thread that resizes one rank's KV cache and measures its memory. Either can take milliseconds,
// which no step should wait for.
class MemoryKeeper {
 public:
  // `job` and `memory` must outlive it.
  MemoryKeeper(const JobPlan& job, int rank, RankMemory& memory);
  ~MemoryKeeper();  // Growth that is under way ends with its rung.

  // To a size on the pool's ladder, once the last resize has ended. Growth stops at the first rung
  // that the device cannot spare.
  void Resize(int num_pages);

  MemoryReport report() const;

 private:
  void Run();
  void MoveTo(int from_pages, int to_pages);
  void Publish(int num_pages);
  bool IsStopping() const;
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const JobPlan& job_;
  const int rank_;
  RankMemory& memory_;

  mutable absl::Mutex mutex_;
  MemoryReport report_ ABSL_GUARDED_BY(mutex_);
  int target_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace lockstep
