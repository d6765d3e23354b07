#include "worker/api/work_pool.h"

#include <pthread.h>

#include <utility>

#include <absl/strings/str_cat.h>

namespace lockstep {

WorkPool::WorkPool(int num_threads, size_t max_bytes) : max_bytes_(max_bytes) {
  for (int i = 0; i < num_threads; ++i) threads_.emplace_back([this] { Work(); });
}

WorkPool::~WorkPool() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

absl::Status WorkPool::Submit(size_t bytes, std::function<void()> job) {
  const absl::MutexLock lock(&mutex_);
  if (held_bytes_ + bytes > max_bytes_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        held_bytes_, " bytes of requests are waiting to be tokenized already; retry later"));
  }
  held_bytes_ += bytes;
  jobs_.push_back({bytes, std::move(job)});
  return absl::OkStatus();
}

bool WorkPool::HasWorkOrStops() const { return stopping_ || !jobs_.empty(); }

void WorkPool::Work() {
  pthread_setname_np(pthread_self(), "api-work");
  while (true) {
    Job job;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(this, &WorkPool::HasWorkOrStops));
      if (stopping_) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    job.run();
    const absl::MutexLock lock(&mutex_);
    held_bytes_ -= job.bytes;
  }
}

}  // namespace lockstep
