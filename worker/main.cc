// lockstep-worker: one rank of a job.

#include <cstdlib>
#include <iostream>

#include <glog/logging.h>

#include "worker/backend/seating.h"
#include "worker/base/heap.h"
#include "worker/base/logging.h"
#include "worker/base/status.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/cluster/mpi_world.h"
#include "worker/cluster/task_environment.h"
#include "worker/doctor/examine.h"
#include "worker/engine/rank.h"
#include "worker/fetch_model.h"
#include "worker/flags/command_line.h"
#include "worker/leader.h"

namespace lockstep {
namespace {

// Collective: all ranks succeed, or all get the same error.
absl::StatusOr<std::unique_ptr<Rank>> Start(World& world, JobOptions& options, Leader& leader) {
  if (options.num_ranks && *options.num_ranks != world.size()) {
    return InvalidArgument("--tensor-parallel-size is ", *options.num_ranks, ", but this job has ",
                           world.size(), " ranks; use `lockstep serve`, or `mpirun -np ",
                           *options.num_ranks, " lockstep-worker`");
  }
  ASSIGN_OR_RETURN(const std::string warning,
                   CheckSeats(world, TakeSeat(world, options.engine.device)));
  ASSIGN_OR_RETURN(options.server.model.tokenizer_folder, world.Agree(FetchTokenizer(options)));
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   world.Agree(FetchModel(options, world.size())));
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

// After a failure it exits without the usual clean-up, which could wait for ever on a stuck GPU.
int Main(int argc, char** argv) {
  ConfigureHeap();
  Launch launch;
  JobOptions& options = launch.options;
  if (const auto exit_code = ParseWorkerCommandLine(argc, argv, launch)) return *exit_code;
  StartLogging(argv[0]);
  std::unique_ptr<World> world = JoinWorld();
  if (options.num_ranks != 1) ExitIfAloneByMistake(world->size());
  if (options.doctor) {
    if (!Examine(*world, options.engine, options.source.model)) std::_Exit(1);
    return 0;
  }
  const HeapTrimmer trimmer;
  const bool leads = world->rank() == 0;
  if (leads && options.supervised) std::cout << kWorldFormedLine << std::flush;
  Leader leader(options);

  const absl::StatusOr<std::unique_ptr<Rank>> rank = Start(*world, options, leader);
  if (!rank.ok()) {
    if (leads) ReportFailure(rank.status(), launch);
    world.reset();
    // The launcher has the report, and any other exit code makes mpirun bury it under a banner.
    std::_Exit(options.supervised ? 0 : ExitCode(rank.status()));
  }

  if (leads && !options.supervised) {
    LogNotes(launch);
    WarnIfExposed(options.server.listen);
  }
  if (const absl::Status status = leads ? leader.Serve(**rank) : (*rank)->Follow(); !status.ok()) {
    // Only this rank knows. Leaving without MPI's goodbye makes mpirun end the others.
    ReportFailure(WithContext(absl::StrCat("rank ", world->rank()), status), launch);
    std::_Exit(1);
  }
  return 0;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc, argv); }
