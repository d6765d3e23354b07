// From a command line, its --config file and the environment to the options of a job.
#pragma once

#include <vector>

#include <absl/status/status.h>

#include "worker/flags/flag.h"
#include "worker/flags/launch.h"

namespace lockstep {

// Fills `launch`, whose options `flags` must set. The command line wins over the file, and the file
// over the variables; a value that loses is not even read.
absl::Status ReadLaunch(std::vector<Setting> command_line, const Environment& environment,
                        const Flags& flags, Scope scope, Launch& launch);

}  // namespace lockstep
