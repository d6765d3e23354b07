#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/base/file.h"

namespace lockstep {

// A running mpirun, and the workers under it. None of them outlives this process.
struct Mpirun {
  // `worker_arguments` are passed as they are, through no shell. Call it from the main thread.
  static absl::StatusOr<Mpirun> Start(int num_ranks,
                                      const std::vector<std::string>& worker_arguments);

  // Waits until mpirun and every local rank are gone. True if mpirun exited with 0.
  bool Reap() const;

  pid_t pid;
  Pipe input;       // To rank 0. The read end stays open here too, so a write never raises SIGPIPE.
  UniqueFd output;  // From all ranks. It ends when mpirun does.
};

}  // namespace lockstep
