#pragma once

#include <cstdint>

#include <absl/time/time.h>

namespace lockstep {

// How long a client may leave its request half sent, or its answer unread.
struct Patience {
  absl::Duration in_the_way = absl::Seconds(3);  // While others wait for the memory that it holds.
  absl::Duration otherwise = absl::Minutes(10);

  // Over HTTP only.
  absl::Duration for_headers = absl::Seconds(30);  // And as long for a TLS handshake.
  // Load balancers reuse a connection for 60 s, and fail a request that meets our closing it.
  absl::Duration between_requests = absl::Minutes(2);
};

// Progress within a message cannot always be seen, so a large one gets this much more time.
inline absl::Duration TransferAllowance(int64_t bytes) {
  constexpr double kSlowestBytesPerSecond = 1 << 20;
  return absl::Seconds(bytes / kSlowestBytesPerSecond);
}

// How often clients that we wait for are looked at.
inline constexpr absl::Duration kSweepInterval = absl::Milliseconds(250);

// What calls get to end in when a transport closes.
inline constexpr absl::Duration kCloseGrace = absl::Seconds(1);

}  // namespace lockstep
