// Keeps the heap's resident size close to what is in use, so that bytes which the program counts
// are the bytes which the system charges.
#pragma once

#include <thread>

#include <absl/synchronization/notification.h>

namespace lockstep {

// Call it before any thread starts.
void ConfigureHeap();

// While it lives, free pages within the heap go back to the system about once a second.
class HeapTrimmer {
 public:
  HeapTrimmer();
  ~HeapTrimmer() { done_.Notify(); }

 private:
  absl::Notification done_;
  std::jthread thread_;
};

}  // namespace lockstep
