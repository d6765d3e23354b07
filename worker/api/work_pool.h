#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include <absl/synchronization/mutex.h>

namespace lockstep {

// Threads for a request's slow start (parsing, templates, tokenizing), so that neither the engine
// nor anyone's stream waits for it. They sleep when there is no work. Any thread may call it.
class WorkPool {
 public:
  explicit WorkPool(int num_threads);

  // Waits for the jobs that have started, and drops the rest.
  ~WorkPool();

  // The queue has no bound of its own: each job carries its request's Charge.
  void Submit(std::function<void()> job);

 private:
  void Work();
  bool HasWorkOrStops() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<std::function<void()>> jobs_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace lockstep
