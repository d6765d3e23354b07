#include "worker/cluster/watchdog.h"

#include <cstdlib>
#include <iostream>
#include <utility>

namespace lockstep {

Watchdog::Watchdog(absl::Duration timeout, std::string last_words)
    : thread_([this, timeout, last_words = std::move(last_words)] {
        if (dismissed_.WaitForNotificationWithTimeout(timeout)) return;
        std::cerr << "lockstep-worker: " + last_words + "\n";
        std::_Exit(1);
      }) {}

}  // namespace lockstep
