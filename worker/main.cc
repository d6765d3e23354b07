// lockstep-worker: one rank of a job.

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <optional>

#include <glog/logging.h>

#include "worker/backend/seating.h"
#include "worker/base/heap.h"
#include "worker/base/logging.h"
#include "worker/base/status.h"
#include "worker/cluster/host.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/cluster/mpi_world.h"
#include "worker/cluster/task_environment.h"
#include "worker/cluster/watchdog.h"
#include "worker/cluster/watcher.h"
#include "worker/doctor/examine.h"
#include "worker/engine/rank.h"
#include "worker/fetch_model.h"
#include "worker/flags/command_line.h"
#include "worker/leader.h"
#include "worker/same_job.h"

namespace lockstep {
namespace {

absl::Status CheckNumRanks(const JobOptions& options, int world_size) {
  if (options.num_ranks.value_or(world_size) == world_size) return absl::OkStatus();
  return InvalidArgument("--tensor-parallel-size is ", *options.num_ranks, ", but this job has ",
                         world_size, " ranks; use `lockstep serve`, or `mpirun -np ",
                         *options.num_ranks, " lockstep-worker`");
}

// Collective: all ranks succeed, or all get the same error.
absl::StatusOr<std::unique_ptr<Rank>> Start(World& world, Launch& launch, Leader& leader) {
  JobOptions& options = launch.options;
  RETURN_IF_ERROR(world.Agree(CheckNumRanks(options, world.size())));
  RETURN_IF_ERROR(CheckSameOptions(world, launch));
  ASSIGN_OR_RETURN(const std::string warning,
                   CheckSeats(world, TakeSeat(world, options.engine.device)));
  world.pulse().Enter(Phase::kFetching);
  ASSIGN_OR_RETURN(options.server.model.tokenizer_folder, world.Agree(FetchTokenizer(options)));
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   world.Agree(FetchModel(options, world.size())));
  RETURN_IF_ERROR(CheckSameModel(world, folder, options.engine.load_format));
  RETURN_IF_ERROR(world.Agree(world.rank() == 0 ? leader.Prepare(folder) : absl::OkStatus()));
  absl::StatusOr<std::unique_ptr<Rank>> rank = Rank::Load(world, folder, options.engine);
  LOG_IF(WARNING, rank.ok() && world.rank() == 0 && !warning.empty()) << warning;
  return rank;
}

void ReportFailure(const absl::Status& failure, const Launch& launch) {
  if (launch.options.supervised) {
    std::cout << EncodeReport(failure) << std::flush;
  } else {
    std::cerr << absl::StrCat("lockstep-worker: ", InUsersTerms(failure, launch).message(), "\n");
  }
}

Deadlines DeadlinesOf(const JobOptions& options) {
  const absl::Duration step = absl::Seconds(options.step_timeout_seconds);
  return {step, std::max(step, absl::Seconds(options.engine.distributed_timeout_seconds))};
}

// For the time in which the ranks cannot yet watch each other, unless the launcher does.
std::unique_ptr<Watchdog> GuardJoining(const JobOptions& options) {
  if (options.supervised) return nullptr;
  const absl::Duration timeout = DeadlinesOf(options).start_up;
  return std::make_unique<Watchdog>(
      timeout, absl::StrCat("a rank on ", HostName(), " has waited ", absl::FormatDuration(timeout),
                            " for the others to join (--distributed-timeout-seconds); check that "
                            "each has started, and that the hosts reach each other"));
}

absl::StatusOr<std::unique_ptr<Watcher>> Watch(World& world, const Launch& launch, Leader& leader) {
  const auto guard = GuardJoining(launch.options);
  RETURN_IF_ERROR(CheckSameVersion(world));
  return Watcher::Start(world, DeadlinesOf(launch.options), [&](const absl::Status& verdict) {
    ReportFailure(verdict, launch);
    leader.Abort(verdict.message());
  });
}

// After a failure it exits without the usual clean-up, which could wait for ever on a stuck GPU.
int Main(int argc, char** argv) {
  ConfigureHeap();
  Launch launch;
  JobOptions& options = launch.options;
  if (const auto exit_code = ParseWorkerCommandLine(argc, argv, launch)) return *exit_code;
  StartLogging(argv[0]);
  std::unique_ptr<Watchdog> guard = GuardJoining(options);
  std::unique_ptr<World> world = JoinWorld();
  guard.reset();
  if (options.num_ranks != 1) ExitIfAloneByMistake(world->size());
  const bool leads = world->rank() == 0;
  // Scripts wait for the ready line, which is rank 0's if there is no launcher.
  if (world->size() > 1 && (options.supervised || !leads)) TagLogs(world->rank(), HostName());
  if (options.doctor) {
    if (leads && options.supervised) std::cout << kWorldFormedLine << std::flush;
    if (!Examine(*world, options.engine, options.source.model)) std::_Exit(1);
    return 0;
  }
  std::optional<LauncherHeartbeat> heartbeat;
  if (options.supervised && world->size() == 1) heartbeat.emplace(DeadlinesOf(options).heartbeat());
  const HeapTrimmer trimmer;
  Leader leader(options);
  absl::StatusOr<std::unique_ptr<Watcher>> watcher = Watch(*world, launch, leader);
  if (leads && options.supervised) std::cout << kWorldFormedLine << std::flush;

  const absl::StatusOr<std::unique_ptr<Rank>> rank =
      watcher.ok() ? Start(*world, launch, leader) : watcher.status();
  if (!rank.ok()) {
    if (leads) ReportFailure(rank.status(), launch);
    if (watcher.ok()) watcher->reset();
    world.reset();
    // The launcher has the report, and any other exit code makes mpirun bury it under a banner.
    std::_Exit(options.supervised ? 0 : ExitCode(rank.status()));
  }

  if (RanksObeySignals(options)) (*watcher)->RelaySignals();
  if (leads && !options.supervised) {
    LogNotes(launch);
    WarnIfExposed(options.server.listen);
  }
  const absl::Status status = leads ? leader.Serve(**rank) : (*rank)->Follow();
  if (!status.ok()) world->Abandon(status);
  return 0;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc, argv); }
