// All that a user can choose about a job. `run`, `serve`, `plan` and the worker share it.
#pragma once

#include <optional>
#include <string>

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
  bool supervised = false;  // Rank 0's stdin and stdout are a channel to the launcher.
  bool doctor = false;      // The ranks only examine their hosts, and need no model.
};

}  // namespace lockstep
