#include "worker/api/work_pool.h"

#include <pthread.h>

#include <utility>

namespace lockstep {

WorkPool::WorkPool(int num_threads) {
  for (int i = 0; i < num_threads; ++i) threads_.emplace_back([this] { Work(); });
}

WorkPool::~WorkPool() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

void WorkPool::Submit(std::function<void()> job) {
  const absl::MutexLock lock(&mutex_);
  jobs_.push_back(std::move(job));
}

bool WorkPool::HasWorkOrStops() const { return stopping_ || !jobs_.empty(); }

void WorkPool::Work() {
  pthread_setname_np(pthread_self(), "api-work");
  while (true) {
    std::function<void()> job;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(this, &WorkPool::HasWorkOrStops));
      if (stopping_) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    job();
  }
}

}  // namespace lockstep
