#include "worker/cluster/mpi_world.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <glog/logging.h>
#include <mpi.h>

#include "worker/base/wait.h"
#include "worker/cluster/host.h"
#include "worker/cluster/watchdog.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

// A follower that has waited long for a broadcast stops polling, and rank 0 rings before any that
// comes almost that late. So the token loop never does.
constexpr std::chrono::milliseconds kRingAfter(40);
constexpr std::chrono::milliseconds kSleepAfter(50);
constexpr absl::Duration kLongestSleep =
    absl::Milliseconds(250);  // For one that was slow to arrive.

std::atomic<const World*> joined_world = nullptr;

// The files behind Open MPI's shared memory that this process has mapped.
std::vector<std::string> SegmentFiles() {
  std::vector<std::string> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, "/vader_segment.") || absl::StrContains(line, "/sm_segment.")) {
      files.push_back(line.substr(line.find('/')));
    }
  }
  return files;
}

// Only non-blocking calls: MPI's blocking ones spin for as long as they wait. An MPI error ends the
// job, by way of ompi_rte_abort below.
class MpiWorld final : public World {
 public:
  MpiWorld() {
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    joined_world = this;
    // Once all have mapped them they need no names, which would outlive a job that is killed.
    segment_files_ = SegmentFiles();
    Barrier();
    for (const std::string& file : segment_files_) unlink(file.c_str());
  }

  ~MpiWorld() override {
    const Watchdog stuck(absl::Seconds(30), "another rank died or froze as MPI was closing");
    // MPI_Finalize complains of a file that it cannot remove.
    for (const std::string& file : segment_files_) mknod(file.c_str(), S_IFREG | 0600, 0);
    Barrier();
    joined_world = nullptr;
    MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  // The first packet carries the length and, for most decode steps, the whole message.
  void Broadcast(std::vector<std::byte>& message) override {
    struct {
      size_t length;
      std::array<std::byte, 2040> bytes;
    } packet = {message.size(), {}};
    const auto in_packet = [&] { return std::min(packet.length, packet.bytes.size()); };
    std::copy_n(message.begin(), in_packet(), packet.bytes.begin());
    MPI_Request request = StartBroadcast(&packet, sizeof(packet));
    RingOrSleep(request);
    Finish(request);
    message.resize(packet.length);
    std::copy_n(packet.bytes.begin(), in_packet(), message.begin());
    if (packet.length > in_packet()) {
      request = StartBroadcast(message.data() + in_packet(), packet.length - in_packet());
      Finish(request);
    }
  }

  void AllGather(std::span<const std::byte> own, std::byte* all) override {
    const int count = Count(own.size());
    MPI_Request request;
    MPI_Iallgather(own.data(), count, MPI_BYTE, all, count, MPI_BYTE, MPI_COMM_WORLD, &request);
    Finish(request);
  }

 private:
  static int Count(size_t bytes) {
    CHECK_LE(bytes, size_t{INT_MAX});
    return static_cast<int>(bytes);
  }

  static MPI_Request StartBroadcast(void* data, size_t bytes) {
    MPI_Request request;
    MPI_Ibcast(data, Count(bytes), MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    return request;
  }

  static bool IsDone(MPI_Request& request) {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  }

  void Finish(MPI_Request& request) const {
    const Pulse::Waiting waiting = pulse().AwaitPeers();
    WaitUntil([&] { return IsDone(request); });
  }

  void RingOrSleep(MPI_Request& request) {
    const int64_t number = ++num_broadcasts_;
    const Clock::time_point start = Clock::now();
    const Clock::duration gap = start - std::exchange(last_broadcast_, start);
    if (lifeline() == nullptr) return;
    if (rank_ == 0) {
      if (gap > kRingAfter) lifeline()->Ring(number);
      return;
    }
    const Pulse::Waiting waiting = pulse().AwaitPeers();
    WaitUntil([&] { return IsDone(request) || Clock::now() - start > kSleepAfter; });
    while (!IsDone(request) && !lifeline()->SleepUntilRung(number, kLongestSleep)) {
    }
  }

  int rank_ = 0;
  int size_ = 1;
  std::vector<std::string> segment_files_;
  int64_t num_broadcasts_ = 0;
  Clock::time_point last_broadcast_;
};

int LocalRank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    const char* value = std::getenv(name);
    if (int local_rank = 0; value && absl::SimpleAtoi(value, &local_rank)) return local_rank;
  }
  return 0;
}

}  // namespace

std::unique_ptr<World> JoinWorld() {
  const std::string device = VisibleDeviceFor(std::getenv(kVisibleDevices), LocalRank());
  setenv(kVisibleDevices, device.c_str(), /*overwrite=*/1);
  // For NCCL, while there are no threads to race with. A prefill's collectives queue behind a
  // decode step's graph; and connections made at first use would allocate after the server is
  // ready.
  setenv("NCCL_GRAPH_MIXING_SUPPORT", "1", /*overwrite=*/1);
  setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  // Under srun --mpi=pmi2 most builds of Open MPI abort. One that can use it is told by its
  // variable.
  const bool by_pmi = std::getenv("PMI_RANK") && std::getenv("OMPI_MCA_pmix");
  if (!std::getenv("PMIX_RANK") && !by_pmi) return SoloWorld();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  return std::make_unique<MpiWorld>();
}

// Takes the place of Open MPI's, which exits on the spot. It is called when a peer's TCP connection
// breaks, whatever the error handler, and rank 0 would be gone before it could say who had died.
extern "C" [[gnu::visibility("default")]] void ompi_rte_abort(int code, const char* /*format*/,
                                                              ...) {
  const absl::Status failure = absl::UnavailableError(absl::StrCat("MPI failed with error ", code));
  if (const World* world = joined_world) world->Abandon(failure);
  std::_Exit(1);  // MPI has said why it cannot start.
}

}  // namespace lockstep
