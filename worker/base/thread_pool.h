#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include <absl/functional/function_ref.h>

#include "kernels/types.h"

namespace lockstep {

// Threads that stay up between operations, since a decode step has hundreds and each lasts tens of
// microseconds. The one thread that calls it is thread 0, and works too. Each task that ends
// counts as progress of the rank.
class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(int task, int thread)>;

  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Runs tasks 0 to `num_tasks` - 1, each on whichever thread is free first, and returns when all
  // are done. It waits for tasks, not threads, so a thread that has lost its core holds up nothing.
  void Run(int num_tasks, Task task);

  // Cuts [0, count) into a range for each thread, or fewer to give each at least `grain` items.
  void RunRanges(int count, int grain, absl::FunctionRef<void(Range)> task);

 private:
  void Help(int thread);
  void RunUnclaimedTasks(int thread);

  // Read only by a thread that has claimed a task, so never while Run sets them.
  const Task* task_ = nullptr;
  int num_tasks_ = 0;
  std::atomic<int> num_unclaimed_ = 0;  // Negative when it is time to exit.

  alignas(64) std::atomic<int> num_unfinished_ = 0;
  alignas(64) std::vector<std::jthread> helpers_;
};

}  // namespace lockstep
