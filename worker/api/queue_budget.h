// RequestCaps::queued_bytes: what requests hold from their first byte until they end.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include <absl/status/status.h>

#include "worker/base/memory_check.h"

namespace lockstep {

// The sum of some Charges, and its cap. Any thread may call it.
class QueueBudget {
 public:
  explicit QueueBudget(int64_t cap_bytes) : cap_bytes_(cap_bytes) {}

  void set_cap_bytes(int64_t bytes) { cap_bytes_ = bytes; }
  int64_t cap_bytes() const { return cap_bytes_; }
  int64_t used_bytes() const { return used_bytes_; }

  // How many times a request has been told to retry.
  int64_t num_shortages() const { return num_shortages_; }

 private:
  friend class Charge;

  std::atomic<int64_t> cap_bytes_;
  std::atomic<int64_t> used_bytes_ = 0;
  std::atomic<int64_t> num_shortages_ = 0;
};

// One request's part of the budget, given back when this object goes: a base, which the protocol
// holds from start to end, and a size that changes with each stage. For one thread at a time.
class Charge {
 public:
  Charge(std::shared_ptr<QueueBudget> budget, int64_t base_bytes);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

  int64_t size() const { return size_; }

  // Whether it could have this size if no other request held anything.
  bool CouldHold(int64_t bytes) const { return bytes <= budget_->cap_bytes_ - base_bytes_; }

  // Call it before allocating. kResourceExhausted if growing would pass the cap; the message says
  // whether waiting can help.
  absl::Status Resize(int64_t bytes);

  // For memory that cannot be refused. Past the cap, it keeps others out.
  void ForceResize(int64_t bytes);

  // Charges a piece of work on top of the present size, until the next Resize.
  MemoryCheck CheckOnTop();

 private:
  const std::shared_ptr<QueueBudget> budget_;
  const int64_t base_bytes_;
  int64_t size_ = 0;
};

}  // namespace lockstep
