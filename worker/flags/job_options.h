// All that a user can choose about a job. `run`, `serve`, `plan` and the worker share it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/api/options.h"
#include "worker/checkpoint/hub/hub.h"
#include "worker/plan/options.h"

namespace lockstep {

struct ServerOptions {
  ListenOptions listen;
  RequestPolicy policy;
  ModelOverrides model;
  std::string endpoint_file;
  int shutdown_timeout_seconds = 30;
};

// The program that starts the ranks.
enum class Starter : uint8_t { kAuto, kMpirun, kSrun };

// Where and how the launcher starts the ranks.
struct ClusterOptions {
  std::string hostfile;
  std::string hosts;
  Starter starter = Starter::kAuto;
  std::vector<std::string> starter_arguments;
  std::vector<std::string> forwarded_variables;  // NAME, or NAME=VALUE.
  int launch_timeout_seconds = 60;
  int max_restarts = 0;
  bool dry_run = false;
};

struct JobOptions {
  ModelSource source;
  std::string model_as_typed;  // The launcher gives its workers a folder in place of a hub id.
  // Where a tokenizer other than the model's comes from. Either part may be empty, for the model's.
  ModelSource tokenizer = {.revision = ""};
  // Each replaces a variable of the hub's, unless it is empty.
  std::string hub_cache;
  std::string hub_token;

  std::optional<int> num_ranks;
  std::optional<bool> sharded;  // Without `num_ranks`: true takes every GPU, and false one.
  EngineOptions engine;
  ServerOptions server;
  int step_timeout_seconds = 30;
  ClusterOptions cluster;
  std::string advertised_host;  // Where clients find a server that listens on every address.
  bool supervised = false;      // Rank 0's stdin and stdout are a channel to the launcher.
  bool doctor = false;          // The ranks only examine their hosts, and need no model.
};

}  // namespace lockstep
