#pragma once

#include <functional>
#include <queue>
#include <vector>

#include <glog/logging.h>

namespace lockstep {

// Hands out ids below a limit, always the lowest free one, so that the memory behind them stays
// packed at the front.
class IdPool {
 public:
  explicit IdPool(int size) : size_(size) {}

  int size() const { return size_; }
  int num_used() const { return num_ever_used_ - static_cast<int>(returned_.size()); }
  int num_free() const { return size_ - num_used(); }

  int Take() {
    CHECK_GT(num_free(), 0);
    if (returned_.empty()) return num_ever_used_++;
    const int id = returned_.top();
    returned_.pop();
    return id;
  }

  void Return(int id) { returned_.push(id); }

 private:
  int size_;
  int num_ever_used_ = 0;
  std::priority_queue<int, std::vector<int>, std::greater<>> returned_;
};

}  // namespace lockstep
