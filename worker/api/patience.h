#pragma once

#include <absl/time/time.h>

namespace lockstep {

// How long a client may leave its request half sent, or its answer unread.
struct Patience {
  absl::Duration in_the_way = absl::Seconds(3);  // While others wait for the memory that it holds.
  absl::Duration otherwise = absl::Minutes(10);
};

}  // namespace lockstep
