// What Slurm has allocated to the job that the launcher runs in.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/flags/launch.h"

namespace lockstep {

struct SlurmNode {
  std::string name;
  int num_tasks = 1;
  int num_gpus = 0;

  bool operator==(const SlurmNode&) const = default;
};

// Turns gpu[08-10,12],big into its names.
absl::StatusOr<std::vector<std::string>> ExpandNodeList(absl::string_view list);

// `details` is the output of `scontrol --details show job`, or empty if there is none. It alone
// tells the GPUs of each node however they were asked for; the variables describe one node or none.
absl::StatusOr<std::vector<SlurmNode>> ReadAllocation(const Environment& environment,
                                                      absl::string_view details);

// The word for `srun --mpi` in the output of `srun --mpi=list`. Empty if Slurm has no PMIx.
std::string FindPmixPlugin(absl::string_view list);

}  // namespace lockstep
