#include "worker/api/queue_budget.h"

#include <absl/strings/str_cat.h>

namespace lockstep {

Charge::Charge(std::shared_ptr<QueueBudget> budget, int64_t base_bytes)
    : budget_(std::move(budget)), base_bytes_(base_bytes) {
  budget_->used_bytes_ += base_bytes_;
}

Charge::~Charge() { budget_->used_bytes_ -= base_bytes_ + size_; }

absl::Status Charge::Resize(int64_t bytes) {
  const int64_t growth = bytes - size_;
  const int64_t needed = base_bytes_ + bytes;
  const int64_t cap = budget_->cap_bytes_;
  if (growth > 0 && !CouldHold(bytes)) {
    // `lockstep batch` gives up on the word "--memory-limit".
    return absl::ResourceExhaustedError(
        absl::StrCat("the request needs at least ", needed, " bytes of memory, but the server has ",
                     cap, " for all requests; send less, or raise its --memory-limit"));
  }
  int64_t used = budget_->used_bytes_;
  do {
    if (growth > 0 && used + growth > cap) {
      ++budget_->num_shortages_;
      // `lockstep batch` retries on the word "later".
      return absl::ResourceExhaustedError(absl::StrCat(
          "the request needs ", needed, " bytes of memory, but others hold ",
          used - base_bytes_ - size_, " of the server's ", cap, " for requests; retry later"));
    }
  } while (!budget_->used_bytes_.compare_exchange_weak(used, used + growth));
  size_ = bytes;
  return absl::OkStatus();
}

void Charge::ForceResize(int64_t bytes) {
  budget_->used_bytes_ += bytes - std::exchange(size_, bytes);
}

MemoryCheck Charge::CheckOnTop() {
  return
      [this, below = size_](size_t bytes) { return Resize(below + static_cast<int64_t>(bytes)); };
}

}  // namespace lockstep
