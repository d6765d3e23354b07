// What srun and mpirun say in a task's environment about how they started it.
#pragma once

#include <functional>
#include <string>

#include <absl/status/status.h>

namespace lockstep {

struct TaskEnvironment {
  // `variable` is as getenv.
  static TaskEnvironment Read(const std::function<const char*(const char*)>& variable);
  static TaskEnvironment OfThisProcess();

  // Fails if srun started several tasks, and this one has found itself alone.
  absl::Status CheckWorldSize(int world_size) const;

  // The tasks of the step, where srun itself started this process as one of them.
  int num_tasks = 1;
  int task = 0;

  // The option by which Slurm gives each task GPUs of its own, as "--gpus-per-task=1", or empty.
  std::string gpu_binding;

  // How to get more than one core; empty if neither program chose this process's cores.
  std::string unpinning_advice;
};

// Ends a process that fails CheckWorldSize, with exit code 2. Only the first task says why.
void ExitIfAloneByMistake(int world_size);

}  // namespace lockstep
