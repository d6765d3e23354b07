#include "worker/doctor/examine.h"

#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include <mpi.h>

#include "worker/backend/device_choice.h"
#include "worker/backend/seating.h"
#include "worker/base/file.h"
#include "worker/base/status.h"
#include "worker/base/version.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/cluster/host.h"
#include "worker/cluster/host_topology.h"
#include "worker/cluster/watchdog.h"
#include "worker/doctor/all_reduce.h"
#include "worker/doctor/facts.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Outcome = AllReduceFacts::Outcome;

constexpr int kUsualHiddenSize = 4096;
constexpr absl::Duration kGrace = absl::Seconds(5);

// "Open MPI v4.1.4", without the rest of its banner.
std::string MpiVersion() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text = {};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string banner = text.data();
  return banner.substr(0, banner.find_first_of(",\n"));
}

HostFacts ExamineHost(const Topology& topology) {
  HostFacts host = {.name = HostName(),
                    .lockstep_version = Release(),
                    .mpi_version = MpiVersion(),
                    .num_cores = static_cast<int>(topology.CoresOf(topology.online).count()),
                    .num_numa_nodes = static_cast<int>(topology.NodesOf(topology.online).size())};
  std::error_code missing;
  if (const fs::space_info space = fs::space("/dev/shm", missing); !missing) {
    host.shared_memory_free_bytes = static_cast<int64_t>(space.available);
  }
  if (rlimit limit; getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    host.locked_memory_bytes = limit.rlim_cur;
  }
  host.has_infiniband =
      fs::directory_iterator("/sys/class/infiniband", missing) != fs::directory_iterator();
  return host;
}

bool IsOn(const char* variable) { return absl::NullSafeStringView(std::getenv(variable)) == "1"; }

// Returns the GPU if it can be used. Collective.
std::unique_ptr<Gpu> ExamineGpu(World& world, const Seat& seat, GpuFacts& facts) {
  const std::vector<std::string> hosts = world.AllGatherText(HostName());
  const std::vector<std::string> uuids = world.AllGatherText(seat.claim.uuid);
  facts = {.claim = seat.claim,
           .p2p_disabled = IsOn("NCCL_P2P_DISABLE"),
           .nccl_blocks = IsOn("NCCL_COMM_BLOCKING")};
  const absl::StatusOr<const CudaModule*> cuda = LoadCudaModule();
  if (cuda.ok()) facts.versions = (*cuda)->versions();
  if (!seat.gpu.ok()) {
    facts.error = std::string(seat.gpu.status().message());
    return nullptr;
  }

  facts.name = seat.gpu->name;
  facts.numa_node = NodeOfPciDevice(seat.gpu->pci_address);
  for (int rank = 0; rank < world.size(); ++rank) {
    if (hosts[rank] != HostName() || uuids[rank] == seat.claim.uuid) continue;
    facts.peers.push_back({rank, (*cuda)->peer_path(seat.claim.uuid, uuids[rank])});
  }
  absl::StatusOr<std::unique_ptr<Gpu>> gpu = (*cuda)->open();
  facts.error = std::string(gpu.status().message());
  if (!gpu.ok()) return nullptr;
  facts.total_bytes = (*gpu)->total_bytes();
  facts.others_bytes = (*gpu)->neighbours_bytes();
  return *std::move(gpu);
}

// Opens every file's header, and returns the model's hidden size.
absl::StatusOr<int> ExamineModel(const fs::path& folder, LoadFormat format) {
  if (folder.empty()) return kUsualHiddenSize;
  if (std::error_code unreadable; !is_directory(folder, unreadable)) {
    return absl::NotFoundError(absl::StrCat(
        "the model is not at ", folder.string(),
        "; copy it to that path on every host, or keep it on a file system that they share"));
  }
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  if (format != LoadFormat::kDummy) RETURN_IF_ERROR(OpenCheckpoint(folder, config).status());
  return config.hidden_size;
}

absl::Status TryAllReduce(World& world, const Gpu* gpu, int hidden_size, absl::Duration timeout,
                          AllReduceFacts& facts) {
  ASSIGN_OR_RETURN(auto reducer, CreateReducer(world, gpu, hidden_size, timeout));
  facts.transport = reducer->transport();
  const auto times = TimeAllReduces(world, *reducer, hidden_size);
  if (!times.ok()) std::ignore = reducer.release();
  ASSIGN_OR_RETURN(facts.times, times);
  return world.Agree(absl::OkStatus());  // No rank may close what another still uses.
}

// In one write, so that the ranks' lines do not mix.
void Publish(const RankFacts& facts) { std::ignore = WriteAll(STDOUT_FILENO, EncodeFacts(facts)); }

}  // namespace

bool Examine(World& world, const EngineOptions& options, const fs::path& model_folder) {
  // A driver, a file server or a collective may each block for ever. NCCL's waits end sooner.
  const absl::Duration timeout = absl::Seconds(options.distributed_timeout_seconds);
  const std::string who = absl::StrCat("rank ", world.rank(), " on ", HostName());
  std::optional<Watchdog> stuck(std::in_place, timeout + kGrace,
                                who + " is stuck on a driver, the model's files or another rank");
  const Seat seat = TakeSeat(world, options.device);
  const Topology topology = Topology::Read();
  RankFacts facts = {.rank = world.rank(),
                     .host = ExamineHost(topology),
                     .cpu = {.cpus = FormatCpus(AllowedCpus()),
                             .numa_nodes = topology.NodesOf(AllowedCpus()),
                             .num_threads = options.threads.value_or(ShareHost(world).num_threads),
                             .unpinning_advice = seat.unpinning_advice}};
  std::unique_ptr<Gpu> gpu;
  if (seat.job_uses_gpus) {
    gpu = ExamineGpu(world, seat, facts.gpu.emplace());
  } else if (const auto choice = ChooseDevice(world, options.device); choice.ok()) {
    facts.why_cpu = choice->reason;
    facts.passes_over_a_gpu = choice->passes_over_a_gpu;
  }
  const absl::StatusOr<int> model = ExamineModel(model_folder, options.load_format);
  facts.model_error = std::string(model.status().message());
  const int hidden_size = world.AllGatherValue(model.value_or(kUsualHiddenSize))[0];

  const bool all_have_devices = std::ranges::min(world.AllGatherValue<int>(gpu || !facts.gpu)) == 1;
  if (!all_have_devices || !CheckSeats(world, seat).ok() || world.size() == 1) {
    Publish(facts);
    return true;
  }
  facts.all_reduce.outcome = Outcome::kUnfinished;
  Publish(facts);
  stuck.emplace(timeout + kGrace, who + " is stuck in the all-reduce");
  const absl::Status status =
      TryAllReduce(world, gpu.get(), hidden_size, timeout, facts.all_reduce);
  facts.all_reduce.outcome = status.ok() ? Outcome::kCorrect : Outcome::kFailed;
  facts.all_reduce.error = std::string(status.message());
  Publish(facts);
  return status.ok();
}

}  // namespace lockstep
