#include "worker/cluster/watchdog.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <utility>

namespace lockstep {

Watchdog::Watchdog(absl::Duration timeout, std::string last_words)
    : thread_([this, timeout, last_words = std::move(last_words)] {
        if (!Expires(timeout)) return;
        std::cerr << "lockstep-worker: " + last_words + "\n";
        std::_Exit(1);
      }) {}

Watchdog::Watchdog(absl::Duration timeout, const World& world, absl::Status failure)
    : thread_([this, timeout, &world, failure = std::move(failure)] {
        if (Expires(timeout)) world.Abandon(failure);
      }) {}

bool Watchdog::Expires(absl::Duration timeout) {
  constexpr absl::Duration kTick = absl::Milliseconds(250);
  for (; timeout > absl::ZeroDuration(); timeout -= kTick) {
    if (dismissed_.WaitForNotificationWithTimeout(std::min(timeout, kTick))) return false;
  }
  return true;
}

}  // namespace lockstep
