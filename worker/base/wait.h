// Every wait between ranks or threads spins briefly, then yields, then sleeps. Spinning answers in
// nanoseconds when each has a core of its own; yielding lets five ranks share two cores; sleeping
// keeps an idle server idle.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace lockstep {

// Spins, then yields. Returns false if `done` still does not hold when it is time to sleep.
template <typename Condition>
bool WaitBriefly(Condition done) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kSpin = std::chrono::microseconds(10);
  constexpr auto kYield = std::chrono::milliseconds(3);
  if (done()) return true;
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > kYield) return false;
    if (waited > kSpin) std::this_thread::yield();
  }
  return true;
}

// Naps grow with the wait, so they lengthen it by a sixteenth at most, and never by over 2 ms.
template <typename Condition>
void WaitUntil(Condition done) {
  using std::chrono::microseconds;
  if (WaitBriefly(done)) return;
  for (microseconds nap(150); !done(); nap = std::min(nap + nap / 16, microseconds(2000))) {
    std::this_thread::sleep_for(nap);
  }
}

}  // namespace lockstep
