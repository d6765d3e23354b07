#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

namespace lockstep {

// Threads for a request's slow start (parsing, templates, tokenizing), so that neither the engine
// nor anyone's stream waits for it. They sleep when there is no work. Any thread may call it.
class WorkPool {
 public:
  WorkPool(int num_threads, size_t max_bytes);

  // Waits for the jobs that have started, and drops the rest.
  ~WorkPool();

  // `bytes` is the memory that `job` holds until it is done. kResourceExhausted if that would take
  // the pool past `max_bytes`.
  absl::Status Submit(size_t bytes, std::function<void()> job);

 private:
  struct Job {
    size_t bytes;
    std::function<void()> run;
  };

  void Work();
  bool HasWorkOrStops() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const size_t max_bytes_;
  absl::Mutex mutex_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  size_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace lockstep
