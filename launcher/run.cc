#include <utility>

#include "launcher/job.h"
#include "launcher/subcommands.h"
#include "worker/base/status.h"

namespace lockstep {

absl::Status Run(Launch launch, const GenerateOptions& request) {
  RETURN_IF_ERROR(CheckGenerateOptions(request));
  return WithPrivateJob(std::move(launch), [&](const PrivateServer& server) {
    return Generate({.address = server.addresses.grpc, .api_key = server.api_key}, request);
  });
}

}  // namespace lockstep
