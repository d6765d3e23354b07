// A server's whole life: checking its plan, fetching its model, and starting its ranks.
#pragma once

#include <functional>
#include <stop_token>
#include <string>

#include <absl/status/status.h>

#include "worker/cluster/launcher_channel.h"
#include "worker/flags/launch.h"

namespace lockstep {

// Each returns when all ranks are gone, or with --dry-run, before any has started. SIGINT stops the
// job. So does SIGTERM, though it drains a server first.

// Logs the ready line, and again after each restart.
absl::Status Serve(Launch launch);

struct PrivateServer {
  Addresses addresses;
  std::string api_key;
  std::stop_token ended;  // Stops once the ranks are gone.
};

// A job on free ports, whose key only `client` knows. That runs on a thread of its own, anew after
// each restart, and the job ends when it returns. If the job ends under it, it must return too:
// with kUnavailable, or once it sees `ended`. The result is then the job's failure, or
// "interrupted".
absl::Status WithPrivateJob(Launch launch,
                            const std::function<absl::Status(const PrivateServer&)>& client);

}  // namespace lockstep
