// Parsing, rendering or tokenizing a text takes from 2 to 40 times its size, and which of those
// shows only on the way. So the caller is asked as the work goes.
#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include <absl/status/status.h>

namespace lockstep {

// Told the bytes that the work is about to hold, each time that is more than ever before. An error
// ends the work, and becomes its result. An empty one allows everything.
using MemoryCheck = std::function<absl::Status(size_t bytes)>;

// For work that is done while `held_bytes` more are held. `check` must outlive the result.
inline MemoryCheck OnTopOf(size_t held_bytes, const MemoryCheck& check) {
  if (!check) return {};
  return [held_bytes, &check](size_t bytes) { return check(held_bytes + bytes); };
}

// The working side of a MemoryCheck, which must outlive it.
class MemoryGauge {
 public:
  // Thrown by Grow, for whoever made the gauge to catch.
  struct Refusal {
    absl::Status status;
  };

  explicit MemoryGauge(const MemoryCheck& check) : check_(check) {}

  void Grow(size_t bytes) {
    if (check_ && bytes_ + bytes > peak_bytes_) {
      if (absl::Status status = check_(bytes_ + bytes); !status.ok()) {
        throw Refusal{std::move(status)};
      }
      peak_bytes_ = bytes_ + bytes;
    }
    bytes_ += bytes;
  }

  void Shrink(size_t bytes) { bytes_ -= bytes; }

  size_t bytes() const { return bytes_; }

 private:
  const MemoryCheck& check_;
  size_t bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace lockstep
