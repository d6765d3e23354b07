// The subcommands that start a job or prepare for one. Those that talk to a server are in client/.
#pragma once

#include <absl/status/status.h>

#include "launcher/client/commands.h"
#include "launcher/supervisor.h"
#include "worker/checkpoint/hub/hub.h"

namespace lockstep {

absl::Status Serve(const Launch& launch);
absl::Status Run(Launch launch, const GenerateOptions& request);
absl::Status Download(const ModelSource& source);

}  // namespace lockstep
