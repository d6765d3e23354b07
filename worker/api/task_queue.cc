#include "worker/api/task_queue.h"

#include <utility>

namespace lockstep {

bool TaskQueue::Push(Task task) {
  const absl::MutexLock lock(&mutex_);
  tasks_.push_back(std::move(task));
  return !std::exchange(woken_, true);
}

bool TaskQueue::PushOutput(Task task, int64_t bytes, bool urgent) {
  const absl::MutexLock lock(&mutex_);
  if (!HasRoom()) mutex_.Await(absl::Condition(this, &TaskQueue::HasRoom));
  tasks_.push_back(std::move(task));
  output_bytes_ += bytes;
  if (!urgent && output_bytes_ < kMaxOutputBytes / 4) return false;
  return !std::exchange(woken_, true);
}

bool TaskQueue::has_output() const {
  const absl::MutexLock lock(&mutex_);
  return output_bytes_ > 0;
}

std::vector<TaskQueue::Task> TaskQueue::Take() {
  const absl::MutexLock lock(&mutex_);
  output_bytes_ = 0;
  woken_ = false;
  return std::exchange(tasks_, {});
}

}  // namespace lockstep
