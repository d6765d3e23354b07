#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/file.h"

namespace lockstep {

// Sockets on one port, for each address of a host. They do not block, and close on exec.
struct Listeners {
  std::vector<UniqueFd> sockets;
  int port = 0;
};

// Where a user asked us to listen. An address that this machine lacks is passed over while the host
// has another, but the port must be free on all.
class ListenAddress {
 public:
  // `host` may be in brackets. Port 0 is any free one. Errors name `port_flag`.
  ListenAddress(absl::string_view host, int port, absl::string_view port_flag);

  std::string ToString() const;

  absl::Status CheckFree() const { return Bind(/*listens=*/false).status(); }
  absl::StatusOr<Listeners> Listen() const { return Bind(/*listens=*/true); }

 private:
  absl::StatusOr<Listeners> Bind(bool listens) const;

  std::string host_;
  int port_;
  std::string port_flag_;
};

}  // namespace lockstep
