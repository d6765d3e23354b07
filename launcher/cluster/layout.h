// Which ranks go on which host, and what starts them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/flags/job_options.h"

namespace lockstep {

struct Layout {
  struct Host {
    std::string name;
    std::string user;  // For ssh. Empty: ssh's choice.
    int num_ranks = 0;
    int num_allocated_gpus = 0;  // By Slurm, unless the ranks will not use them.
    bool is_local = false;       // The launcher runs on it.
    // What other hosts can call it, unless the name is an alias of ssh's or means loopback.
    bool name_is_public = false;
  };

  std::vector<Host> hosts;  // In the order of their ranks; the launcher's own comes first.
  Starter starter = Starter::kMpirun;
  std::string pmix_plugin;  // For srun.

  int num_ranks() const;
  bool is_local() const;  // Every rank is on the launcher's host.

  // A line for each host.
  std::string Table() const;
};

Layout LocalLayout(int num_ranks);

// From --hostfile or --hosts, or else from the Slurm allocation; -np takes the first of their
// slots. Nothing if there is neither: then the model decides how many ranks this host gets.
absl::StatusOr<std::optional<Layout>> ClusterLayout(const JobOptions& options);

}  // namespace lockstep
