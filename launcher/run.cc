#include <utility>

#include "launcher/job.h"
#include "launcher/subcommands.h"
#include "worker/base/status.h"

namespace lockstep {

absl::Status Run(Launch launch, const GenerateOptions& request) {
  RETURN_IF_ERROR(CheckGenerateOptions(request));
  // SIGTERM, as from `timeout`, is about this very answer, so there is nothing to drain.
  launch.worker_flags.emplace_back("--shutdown-timeout=0");
  launch.options.server.shutdown_timeout_seconds = 0;
  return WithPrivateJob(std::move(launch), [&](const PrivateServer& server) {
    return Generate({.address = server.addresses.grpc, .api_key = server.api_key}, request);
  });
}

}  // namespace lockstep
