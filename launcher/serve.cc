#include <glog/logging.h>

#include "launcher/subcommands.h"

namespace lockstep {

absl::Status Serve(const Launch& launch) {
  return SuperviseJob(launch,
                      [](const Addresses& addresses) { LOG(INFO) << ReadyLine(addresses); });
}

}  // namespace lockstep
