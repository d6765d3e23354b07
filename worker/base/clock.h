#pragma once

#include <chrono>

#include <absl/time/time.h>

namespace lockstep {

// For deadlines: nobody can set this clock. Its times cannot be compared with absl::Now's.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace lockstep
