#include "worker/cluster/task_environment.h"

#include <cstdlib>
#include <cstring>
#include <iostream>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// The options that bind GPUs all come down to a value such as "gpu:per_task:1", whose variable
// depends on Slurm's version. A batch script has only the options' own variables.
std::string GpuBinding(const std::function<const char*(const char*)>& variable) {
  absl::string_view binding = absl::NullSafeStringView(variable("SLURM_GPU_BIND"));
  for (const char* name : {"SLURM_TRES_BIND", "SLURMD_TRES_BIND"}) {
    const absl::string_view value = absl::NullSafeStringView(variable(name));
    if (const size_t start = value.find("gpu:"); start != value.npos) {
      binding = value.substr(start + std::strlen("gpu:"));
    }
  }
  if (absl::EndsWith(binding, "none")) return "";
  if (absl::ConsumePrefix(&binding, "per_task:")) return absl::StrCat("--gpus-per-task=", binding);
  if (!binding.empty()) return absl::StrCat("--gpu-bind=", binding);
  const char* count = variable("SLURM_GPUS_PER_TASK");
  return count ? absl::StrCat("--gpus-per-task=", count) : "";
}

}  // namespace

TaskEnvironment TaskEnvironment::Read(const std::function<const char*(const char*)>& variable) {
  const auto text = [&](const char* name) { return absl::NullSafeStringView(variable(name)); };
  const auto number = [&](const char* name, int otherwise) {
    int value = 0;
    return absl::SimpleAtoi(text(name), &value) ? value : otherwise;
  };
  const bool under_mpirun = variable("OMPI_COMM_WORLD_SIZE") != nullptr;

  TaskEnvironment environment = {.gpu_binding = GpuBinding(variable)};
  // A batch script has SLURM_NTASKS too, but no step. The step that mpirun's ranks see is that of
  // its daemons, and the one that a terminal sees is that of its shell.
  if (!under_mpirun && variable("SLURM_PTY_PORT") == nullptr) {
    environment.num_tasks = number("SLURM_STEP_NUM_TASKS", 1);
    environment.task = number("SLURM_PROCID", 0);
  }
  // Open MPI 4 and 5 each have a name for --bind-to.
  if (under_mpirun && text("OMPI_MCA_hwloc_base_binding_policy") != "none" &&
      text("PRTE_MCA_hwloc_default_binding_policy") != "none") {
    environment.unpinning_advice = "give mpirun --bind-to none";
  } else if (variable("SLURM_JOB_ID") != nullptr) {
    environment.unpinning_advice = "give sbatch and srun --cpus-per-task=N";
  }
  return environment;
}

TaskEnvironment TaskEnvironment::OfThisProcess() { return Read(std::getenv); }

absl::Status TaskEnvironment::CheckWorldSize(int world_size) const {
  if (num_tasks == 1 || world_size > 1) return absl::OkStatus();
  return InvalidArgument(
      "srun started ", num_tasks, " tasks, but each is a world of one and would ",
      "load the whole model; use `srun --mpi=pmix`, or mpirun if `srun ",
      "--mpi=list` has no pmix (or add -np 1, for ", num_tasks, " separate servers)");
}

void ExitIfAloneByMistake(int world_size) {
  const TaskEnvironment environment = TaskEnvironment::OfThisProcess();
  const absl::Status status = environment.CheckWorldSize(world_size);
  if (status.ok()) return;
  if (environment.task == 0) {
    std::cerr << absl::StrCat("lockstep-worker: ", status.message(), "\n");
  } else {
    absl::SleepFor(absl::Seconds(1));  // Under --kill-on-bad-exit, leaving would silence the first.
  }
  std::_Exit(ExitCode(status));
}

}  // namespace lockstep
