// One start of the ranks, from mpirun or srun to the last process. For the main thread.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "launcher/cluster/layout.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/flags/job_options.h"

namespace lockstep {

struct Ranks {
  Layout layout;
  std::vector<std::string> arguments;  // Of lockstep-worker.
  std::vector<std::string> files;      // That every host must have.

  // Rank 0 must print kWorldFormedLine within --launch-timeout. These get the rest of stdout.
  std::function<void(const Addresses&)> on_ready;
  std::function<void(absl::string_view line)> on_output;  // Unset: it joins the log.
};

struct Outcome {
  absl::Status status;  // OK if every rank has exited with 0, or was told to stop.
  bool was_ready = false;
  bool died = false;  // Rather than refused to start.
  bool was_told_to_end = false;
};

// Checks the other hosts, starts the ranks, and returns when all of them are gone. SIGTERM drains
// them; SIGINT and StopJob stop them.
Outcome Supervise(const Ranks& ranks, const JobOptions& options);

// For --dry-run: prints the layout, and the command that Supervise would run.
absl::Status PrintCommand(const Ranks& ranks, const JobOptions& options);

// For any thread.
void StopJob();

}  // namespace lockstep
