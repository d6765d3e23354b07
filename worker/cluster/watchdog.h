#pragma once

#include <string>
#include <thread>

#include <absl/synchronization/notification.h>
#include <absl/time/time.h>

#include "worker/cluster/world.h"

namespace lockstep {

// Prints a line and ends the process, unless it is destroyed in time. It is for calls that may
// never return and cannot be polled, such as a launch behind a frozen collective. Time for which
// the process is suspended does not count.
class Watchdog {
 public:
  Watchdog(absl::Duration timeout, std::string last_words);
  // Abandons the job instead, so that its clients and the other ranks hear why.
  Watchdog(absl::Duration timeout, const World& world, absl::Status failure);
  ~Watchdog() { dismissed_.Notify(); }

 private:
  bool Expires(absl::Duration timeout);

  absl::Notification dismissed_;
  std::jthread thread_;
};

}  // namespace lockstep
