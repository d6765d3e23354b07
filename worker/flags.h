// The flags that `lockstep run`, `serve`, `plan` and `lockstep-worker` share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/api/options.h"
#include "worker/checkpoint/hub/hub.h"
#include "worker/plan/options.h"

namespace CLI {
class App;
}

namespace lockstep {

struct ServerOptions {
  ListenOptions listen;
  RequestPolicy policy;
  ModelOverrides model;
  std::string endpoint_file;
  int shutdown_timeout_seconds = 30;
};

struct JobOptions {
  ModelSource source;
  std::string model_as_typed;  // The launcher gives its workers a folder in place of a hub id.
  std::optional<int> num_ranks;
  EngineOptions engine;
  ServerOptions server;
  bool supervised = false;  // Rank 0's stdin and stdout are a channel to the launcher.
};

void AddModelFlags(CLI::App& command, ModelSource& source);
void AddEngineFlags(CLI::App& command, JobOptions& options);  // With the model's.
void AddServerFlags(CLI::App& command, ServerOptions& options);

// The engine, memory and server flags that `command` was given, spelled for the workers.
std::vector<std::string> FlagsToForward(const CLI::App& command);

// Each returns an exit code if the program should end now, having printed help or an error.
std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv);
std::optional<int> ParseWorkerCommandLine(int argc, char** argv, JobOptions& options);

}  // namespace lockstep
