#pragma once

#include <string>
#include <thread>

#include <absl/synchronization/notification.h>
#include <absl/time/time.h>

namespace lockstep {

// Prints a line and ends the process, unless it is destroyed in time. It is for calls that may
// never return and cannot be polled, such as a launch behind a frozen collective.
class Watchdog {
 public:
  Watchdog(absl::Duration timeout, std::string last_words);
  ~Watchdog() { dismissed_.Notify(); }

 private:
  absl::Notification dismissed_;
  std::jthread thread_;
};

}  // namespace lockstep
