// lockstep-worker: one rank of a job.

#include <iostream>

#include "worker/base/logging.h"
#include "worker/base/status.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/cluster/mpi_world.h"
#include "worker/engine/rank.h"
#include "worker/fetch_model.h"
#include "worker/flags.h"
#include "worker/leader.h"

namespace lockstep {
namespace {

absl::Status Work(World& world, const JobOptions& options) {
  if (options.num_ranks && *options.num_ranks != world.size()) {
    return InvalidArgument("--tensor-parallel-size is ", *options.num_ranks, ", but this job has ",
                           world.size(), " ranks; use `lockstep serve`, or `mpirun -np ",
                           *options.num_ranks, " lockstep-worker`");
  }
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   world.Agree(FetchModel(options, world.size())));

  const bool leads = world.rank() == 0;
  Leader leader(options);
  RETURN_IF_ERROR(world.Agree(leads ? leader.Prepare(folder) : absl::OkStatus()));
  ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank, Rank::Load(world, folder, options.engine));
  return leads ? leader.Serve(*rank) : rank->Follow();
}

int Main(int argc, char** argv) {
  JobOptions options;
  if (const auto exit_code = ParseWorkerCommandLine(argc, argv, options)) return *exit_code;
  StartLogging(argv[0]);
  const std::unique_ptr<World> world = JoinWorld();
  const absl::Status status = Work(*world, options);

  if (!status.ok() && world->rank() == 0) {
    if (options.supervised) {
      std::cout << EncodeReport(status) << std::flush;
    } else {
      std::cerr << absl::StrCat("lockstep-worker: ", status.message(), "\n");
    }
  }
  // The launcher has the report, and any other exit code makes mpirun bury it under a banner.
  return options.supervised ? 0 : ExitCode(status);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc, argv); }
