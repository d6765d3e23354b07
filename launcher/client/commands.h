// The subcommands that talk to a running server: generate, chat, status and bench.
#pragma once

#include <functional>

#include <absl/status/status.h>

#include "launcher/client/conversation.h"

namespace CLI {
class App;
}

namespace lockstep {

using Command = std::function<absl::Status()>;

// Parsing sets `chosen` if the command line names one of them. It must outlive the parse.
void AddClientCommands(CLI::App& app, Command& chosen);

// The flags of Generate, for any command that ends by calling it.
void AddGenerateFlags(CLI::App& command, GenerateOptions& options);

}  // namespace lockstep
