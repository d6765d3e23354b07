#include "worker/cluster/mpi_world.h"

#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <cstdlib>

#include <absl/strings/numbers.h>
#include <glog/logging.h>
#include <mpi.h>

#include "worker/base/wait.h"
#include "worker/cluster/host.h"

namespace lockstep {
namespace {

// Only non-blocking calls: MPI's blocking ones spin for as long as they wait. An MPI error ends the
// job, by MPI's default.
class MpiWorld final : public World {
 public:
  MpiWorld() {
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  ~MpiWorld() override { MPI_Finalize(); }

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
    BroadcastBytes(&packet, sizeof(packet));
    message.resize(packet.length);
    std::copy_n(packet.bytes.begin(), in_packet(), message.begin());
    if (packet.length > in_packet()) {
      BroadcastBytes(message.data() + in_packet(), packet.length - in_packet());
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

  static void BroadcastBytes(void* data, size_t bytes) {
    MPI_Request request;
    MPI_Ibcast(data, Count(bytes), MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    Finish(request);
  }

  static void Finish(MPI_Request& request) {
    WaitUntil([&] {
      int done = 0;
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
      return done != 0;
    });
  }

  int rank_ = 0;
  int size_ = 1;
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

}  // namespace lockstep
