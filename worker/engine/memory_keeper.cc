#include "worker/engine/memory_keeper.h"

#include <pthread.h>

#include <glog/logging.h>

#include "worker/base/sizes.h"

namespace lockstep {

MemoryKeeper::MemoryKeeper(const JobPlan& job, int rank, RankMemory& memory)
    : job_(job),
      rank_(rank),
      memory_(memory),
      report_{job.pool.floor_pages, false, memory.Measure()},
      thread_([this] { Run(); }) {}

MemoryKeeper::~MemoryKeeper() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

void MemoryKeeper::Resize(int num_pages) {
  const absl::MutexLock lock(&mutex_);
  CHECK(!report_.is_resizing);
  report_.is_resizing = true;
  target_pages_ = num_pages;
}

MemoryReport MemoryKeeper::report() const {
  const absl::MutexLock lock(&mutex_);
  return report_;
}

void MemoryKeeper::Run() {
  pthread_setname_np(pthread_self(), "memory");
  while (true) {
    mutex_.LockWhenWithTimeout(absl::Condition(this, &MemoryKeeper::HasWork), absl::Seconds(1));
    const MemoryReport before = report_;
    const int target_pages = target_pages_;
    const bool stopping = stopping_;
    mutex_.Unlock();
    if (stopping) return;

    if (before.is_resizing) MoveTo(before.num_kv_pages, target_pages);
    const MeasuredMemory measured = memory_.Measure();
    const absl::MutexLock lock(&mutex_);
    report_.measured = measured;
    if (before.is_resizing) report_.is_resizing = false;
  }
}

// Each rung is reported as it comes, so that a long prompt can start before its last page exists.
void MemoryKeeper::MoveTo(int from_pages, int to_pages) {
  if (to_pages < from_pages) {
    memory_.ShrinkKv(job_.KvBytes(rank_, to_pages));
    return Publish(to_pages);
  }
  for (int num_pages = from_pages; num_pages < to_pages && !IsStopping();) {
    const int next = job_.pool.SizeFor(num_pages + 1);
    if (const absl::Status status = memory_.GrowKv(job_.KvBytes(rank_, next)); !status.ok()) {
      LOG_EVERY_T(WARNING, 60) << "rank " << rank_ << ": the KV cache stays at "
                               << FormatBytes(job_.KvBytes(rank_, num_pages)) << ": "
                               << status.message();
      return;
    }
    Publish(num_pages = next);
  }
}

void MemoryKeeper::Publish(int num_pages) {
  const absl::MutexLock lock(&mutex_);
  report_.num_kv_pages = num_pages;
  report_.measured.kv_committed_bytes = job_.KvBytes(rank_, num_pages);
}

bool MemoryKeeper::IsStopping() const {
  const absl::MutexLock lock(&mutex_);
  return stopping_;
}

bool MemoryKeeper::HasWork() const { return report_.is_resizing || stopping_; }

}  // namespace lockstep
