#include <thread>

#include "launcher/subcommands.h"
#include "worker/base/status.h"

namespace lockstep {

absl::Status Run(Launch launch, const GenerateOptions& request) {
  RETURN_IF_ERROR(CheckGenerateOptions(request));
  launch.worker_flags.emplace_back("--grpc-port=0");
  // SIGTERM, as from `timeout`, is about this very answer, so there is nothing to drain.
  launch.worker_flags.emplace_back("--shutdown-timeout=0");
  launch.options.server.shutdown_timeout_seconds = 0;
  absl::Status answer = absl::UnavailableError("no answer");
  std::jthread client;
  const absl::Status job = SuperviseJob(launch, [&](const Addresses& addresses) {
    client = std::jthread([&, address = addresses.grpc] {
      answer = Generate({.address = address}, request);
      if (!absl::IsUnavailable(answer)) StopJob();
    });
  });
  if (client.joinable()) client.join();
  RETURN_IF_ERROR(job);
  // The job ended well, so it was told to.
  return absl::IsUnavailable(answer) ? absl::CancelledError("interrupted") : answer;
}

}  // namespace lockstep
