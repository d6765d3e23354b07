#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <absl/synchronization/mutex.h>

namespace lockstep {

// What has been posted to an EventLoop. Any thread may call it.
class TaskQueue {
 public:
  using Task = std::function<void()>;

  // Output that is posted but not yet run. As much again can be in the tasks that are running.
  static constexpr int64_t kMaxOutputBytes = 512 << 10;

  // As EventLoop's Post and PostOutput. True, once until the next Take, if the caller must wake the
  // loop.
  [[nodiscard]] bool Push(Task task);
  [[nodiscard]] bool PushOutput(Task task, int64_t bytes, bool urgent);

  bool has_output() const;

  std::vector<Task> Take();

 private:
  bool HasRoom() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return output_bytes_ < kMaxOutputBytes;
  }

  mutable absl::Mutex mutex_;
  std::vector<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  int64_t output_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lockstep
