// Connects each follower to rank 0 by a socket of its own, which MPI knows nothing of.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/base/file.h"

namespace lockstep {

// All that a follower needs to get in. It must reach only the ranks of this job.
struct Invitation {
  using Secret = std::array<char, 16>;

  uint16_t port;
  // Rank 0 sends this first. Not every address of its host leads there from another host, and a
  // follower must not give the token to whoever else answers.
  Secret greeting;
  Secret token;
};

// Rank 0's port, which is open for as long as this lives.
class Door {
 public:
  static absl::StatusOr<Door> Open(bool to_other_hosts);

  const Invitation& invitation() const { return invitation_; }
  const std::vector<std::string>& addresses() const { return addresses_; }  // Numeric.

  // Non-blocking sockets by rank, as soon as all followers have shown the token. Rank 0 has none,
  // nor has a follower that did not come in time. A stranger holds up nobody.
  std::vector<UniqueFd> Admit(int num_ranks, absl::Duration timeout) const;

 private:
  UniqueFd listener_;
  Invitation invitation_ = {};
  std::vector<std::string> addresses_;
};

// A follower's end, non-blocking too. Tries all the addresses at once.
absl::StatusOr<UniqueFd> Knock(const std::vector<std::string>& addresses,
                               const Invitation& invitation, int rank, absl::Duration timeout);

}  // namespace lockstep
