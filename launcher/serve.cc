#include <glog/logging.h>

#include "launcher/subcommands.h"

namespace lockstep {

absl::Status Serve(const Launch& launch) {
  return SuperviseJob(
      launch, [](const std::string& address) { LOG(INFO) << "ready: gRPC on " << address; });
}

}  // namespace lockstep
