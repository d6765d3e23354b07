#include "launcher/cluster/start_command.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "worker/cluster/host.h"

namespace lockstep {
namespace {

using Words = std::vector<std::string>;

std::set<std::string> VariablesStartingWith(std::initializer_list<const char*> prefixes) {
  std::set<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    for (const char* prefix : prefixes) {
      if (absl::StartsWith(*entry, prefix)) names.emplace(*entry, std::strcspn(*entry, "="));
    }
  }
  return names;
}

std::set<std::string> ForwardedVariables(const ClusterOptions& options) {
  std::set<std::string> names = VariablesStartingWith({"NCCL_", "HF_", "LOCKSTEP_"});
  for (const std::string& variable : options.forwarded_variables) {
    const std::string name = variable.substr(0, variable.find('='));
    if (std::getenv(name.c_str())) names.insert(name);
  }
  return names;
}

void Unset(Invocation& command, std::initializer_list<const char*> prefixes) {
  for (const std::string& name : VariablesStartingWith(prefixes)) command.variables[name].reset();
}

void SetDefault(Invocation& command, const std::string& name, const std::string& value) {
  if (!std::getenv(name.c_str())) command.variables[name] = value;
}

void SetMpiDefaults(Invocation& command, const Layout& layout) {
  // MPI carries only small messages for us, and probing for fabrics doubles its start-up time.
  SetDefault(command, "OMPI_MCA_pml", "ob1");
  // With TCP among these, each rank listens on all of its host's addresses.
  SetDefault(command, "OMPI_MCA_btl", layout.hosts.size() == 1 ? "self,vader" : "self,vader,tcp");
  // Open MPI 4's size. With 5's, four ranks would fill a container's /dev/shm.
  SetDefault(command, "OMPI_MCA_btl_sm_segment_size", "4194304");
  // By default it keeps the job's description in files, and hangs if the disk is too full for them.
  SetDefault(command, "PMIX_MCA_gds", "hash");
  SetDefault(command, "PMIX_MCA_pmix_hwloc_hole_kind", "none");  // The host's, in Open MPI 5.
  // Or gpu1.example.org would be handed to ssh as gpu1.
  const auto has_domain = [](const Layout::Host& host) {
    return absl::StrContains(host.name, '.');
  };
  if (!layout.is_local() && std::ranges::any_of(layout.hosts, has_domain)) {
    SetDefault(command, "OMPI_MCA_orte_keep_fqdn_hostnames", "1");
    SetDefault(command, "PRTE_MCA_prte_keep_fqdn_hostnames", "1");  // Open MPI 5's name.
  }
}

void NameHosts(Invocation& command, const Layout& layout) {
  Words items;
  std::string hostfile;
  for (const auto& host : layout.hosts) {
    items.push_back(absl::StrCat(host.name, ":", host.num_ranks));
    absl::StrAppend(&hostfile, host.user, host.user.empty() ? "" : "@", host.name,
                    " slots=", host.num_ranks, "\n");
  }
  if (absl::StrContains(hostfile, '@')) {  // mpirun takes users only in a file.
    command.file = hostfile;
    command.words.insert(command.words.end(), {"--hostfile", Invocation::kFilePath});
  } else {
    command.words.insert(command.words.end(), {"--host", absl::StrJoin(items, ",")});
  }
}

// Of whatever job the launcher is itself a task of, the rank must see no more than Slurm's id.
Invocation Directly(const Words& program) {
  Invocation command = {.words = program, .is_rank = true};
  Unset(command, {"SLURM_", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_", "OMPI_MCA_orte_jobfam_",
                  "PRTE_LAUNCHED"});
  command.variables.erase("SLURM_JOB_ID");
  return command;
}

// By default that of the Open MPI that the worker is linked to, which need not be on the PATH.
// Given its whole path, mpirun looks for its daemons in the same place on other hosts.
std::string MpirunProgram() {
  if (const char* chosen = std::getenv("LOCKSTEP_MPIRUN"); chosen && *chosen) return chosen;
  return access(MPIRUN_OF_BUILD, X_OK) == 0 ? MPIRUN_OF_BUILD : "mpirun";
}

Invocation Mpirun(const Layout& layout, const ClusterOptions& options) {
  // Ranks divide the cores themselves; left alone, mpirun would pin each to a single one.
  Invocation command = {{MpirunProgram(), "--allow-run-as-root", "--oversubscribe", "--bind-to",
                         "none", "-np", absl::StrCat(layout.num_ranks())}};
  if (layout.is_local()) {
    Unset(command, {"SLURM_"});               // Or it would spread the ranks over the allocation.
    command.variables.erase("SLURM_JOB_ID");  // The ranks read this one, and mpirun does not.
    return command;
  }
  NameHosts(command, layout);
  for (const std::string& name : ForwardedVariables(options)) {
    command.words.insert(command.words.end(), {"-x", name});
  }
  return command;
}

// Every rank must see all the GPUs of its node: NCCL cannot connect those that are bound to
// separate tasks. That is srun's default. --gpu-bind=none would say so too, but Slurm 22.05 then
// gives tasks that share a node no CUDA_VISIBLE_DEVICES, which leaves them free to take other jobs'
// GPUs.
std::string GpuRequest(const Layout& layout) {
  const int count = layout.hosts.front().num_allocated_gpus;
  if (count == 0) return "--gres=none";
  return absl::StrCat(layout.hosts.size() == 1 ? "--gpus=" : "--gpus-per-node=", count);
}

Invocation Srun(const Layout& layout) {
  Words node_of_rank;
  for (const Layout::Host& host : layout.hosts) {
    node_of_rank.insert(node_of_rank.end(), host.num_ranks, host.name);
  }
  // The ranks of a node share all of its allocated cores, and divide them themselves.
  Invocation command = {{"srun", "--mpi=" + layout.pmix_plugin,
                         absl::StrCat("--ntasks=", layout.num_ranks()), "--distribution=arbitrary",
                         "--nodelist=" + absl::StrJoin(node_of_rank, ","), "--overlap",
                         "--overcommit", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=1",
                         "--input=0", "--export=ALL"}};
  command.words.push_back(GpuRequest(layout));
  // srun reads these as options, but they describe the tasks of the job and not our ranks.
  Unset(command, {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_JOB_NUM_NODES",
                  "SLURM_CPUS_PER_", "SRUN_CPUS_PER_", "SLURM_CPU_BIND", "SLURM_GPUS",
                  "SLURM_GPU_BIND", "SLURM_TRES_", "SLURM_LABELIO", "SLURM_PTY_"});
  return command;
}

}  // namespace

absl::StatusOr<std::string> WorkerPath() {
  const std::string path =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("lockstep-worker");
  if (access(path.c_str(), X_OK) == 0) return path;
  return absl::FailedPreconditionError(path + " is missing; it must stand beside lockstep");
}

bool StartsDirectly(const Layout& layout, const ClusterOptions& options) {
  return layout.num_ranks() == 1 && layout.is_local() && layout.starter != Starter::kSrun &&
         options.starter == Starter::kAuto && options.starter_arguments.empty();
}

Invocation StartCommand(const Layout& layout, const ClusterOptions& options, const Words& program) {
  if (StartsDirectly(layout, options)) return Directly(program);
  const bool by_srun = layout.starter == Starter::kSrun;
  Invocation command = by_srun ? Srun(layout) : Mpirun(layout, options);
  SetMpiDefaults(command, layout);
  // Slurm copies our whole environment to other hosts, even for mpirun, and replaces this host's
  // list of GPUs only if it has allocated some.
  if (std::getenv("SLURM_JOB_ID") && !layout.is_local() &&
      layout.hosts.front().num_allocated_gpus == 0 &&
      !ForwardedVariables(options).contains(kVisibleDevices)) {
    Unset(command, {kVisibleDevices});
  }
  for (const Words* more : {&options.starter_arguments, &program}) {
    command.words.insert(command.words.end(), more->begin(), more->end());
  }
  return command;
}

// The kernels answer TCP's probes, so a process that is slow or suspended does not look lost.
void WatchDaemons(Invocation& mpirun, int step_timeout_seconds) {
  const int interval = std::max(step_timeout_seconds / 15, 1);
  const int num_probes = std::max(step_timeout_seconds * 4 / 5 / interval, 2);
  for (const std::string prefix : {"OMPI", "PRTE"}) {  // For Open MPI 4 and 5.
    SetDefault(mpirun, prefix + "_MCA_oob_tcp_keepalive_time", absl::StrCat(interval));
    SetDefault(mpirun, prefix + "_MCA_oob_tcp_keepalive_intvl", absl::StrCat(interval));
    SetDefault(mpirun, prefix + "_MCA_oob_tcp_keepalive_probes", absl::StrCat(num_probes));
  }
}

absl::StatusOr<Process> StartRanks(const Invocation& command) {
  absl::StatusOr<Process> process = Process::Start(command);
  if (command.is_rank || !absl::IsFailedPrecondition(process.status())) return process;
  return absl::FailedPreconditionError(
      absl::StrCat(process.status().message(), "; install Open MPI or load its module"));
}

}  // namespace lockstep
