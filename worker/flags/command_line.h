// CLI11 has the subcommands, their own flags and --help. The flags of a job are in flag.h's table.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "worker/flags/flag.h"
#include "worker/flags/launch.h"

namespace CLI {
class App;
}

namespace lockstep {

// Each returns an exit code if the program should end now, having printed help or an error.
// Otherwise, if the command is about a job, it has filled `launch` and called ExportVariables.

// `job_commands` has the subcommands that are, by name.
std::optional<int> ParseCommandLine(CLI::App& app, const std::map<std::string, Scope>& job_commands,
                                    int argc, char** argv, Launch& launch);
std::optional<int> ParseWorkerCommandLine(int argc, char** argv, Launch& launch);

}  // namespace lockstep
