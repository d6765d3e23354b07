#include "worker/backend/cpu/exchange.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <random>
#include <string>
#include <utility>

#include <absl/strings/match.h>

#include "worker/base/arena.h"
#include "worker/base/file.h"
#include "worker/base/pulse.h"
#include "worker/base/status.h"
#include "worker/base/thread_pool.h"
#include "worker/base/wait.h"
#include "worker/cluster/host.h"
#include "worker/plan/cpu_workspace.h"

namespace lockstep {
namespace {

// Each rank has two buffers and uses them in turn. A rank can be at most one round ahead of
// another, so the one that it writes is never the one that the other still reads.
class SharedMemoryExchange final : public Exchange {
 public:
  // A pair of cache lines, since the hardware fetches them in pairs.
  struct alignas(128) Progress {
    std::atomic<uint64_t> num_rounds;
  };

  SharedMemoryExchange(Arena memory, const World& world, int64_t capacity_bytes)
      : Exchange(std::move(memory)),
        progress_(memory_.Take<Progress>(world.size())),
        buffers_(memory_.Take<std::byte>(2 * capacity_bytes * world.size()).data()),
        capacity_bytes_(capacity_bytes),
        rank_(world.rank()) {}

  bool is_shared_memory() const override { return true; }

  void Share(int64_t /*bytes*/) override {
    progress_[rank_].num_rounds.store(++num_rounds_, std::memory_order_release);
    const Pulse::Waiting waiting = process_pulse.AwaitPeers();
    for (const Progress& peer : progress_) {
      WaitUntil([&] { return peer.num_rounds.load(std::memory_order_acquire) >= num_rounds_; });
    }
  }

 private:
  std::byte* Outbox() override { return BufferOf(rank_, num_rounds_ + 1); }
  const std::byte* Inbox(int rank) const override { return BufferOf(rank, num_rounds_); }

  std::byte* BufferOf(int rank, uint64_t round) const {
    return buffers_ + (2 * rank + round % 2) * capacity_bytes_;
  }

  std::span<Progress> progress_;
  std::byte* buffers_;
  int64_t capacity_bytes_;
  int rank_;
  uint64_t num_rounds_ = 0;
};

class MessageExchange final : public Exchange {
 public:
  MessageExchange(Arena memory, World& world, int64_t capacity_bytes)
      : Exchange(std::move(memory)),
        outbox_(memory_.Take<std::byte>(capacity_bytes)),
        inboxes_(memory_.Take<std::byte>(capacity_bytes * world.size()).data()),
        world_(world) {}

  void Share(int64_t bytes) override {
    shared_bytes_ = bytes;
    world_.AllGather(outbox_.first(bytes), inboxes_);
  }

 private:
  std::byte* Outbox() override { return outbox_.data(); }
  const std::byte* Inbox(int rank) const override { return inboxes_ + rank * shared_bytes_; }

  std::span<std::byte> outbox_;
  std::byte* inboxes_;
  World& world_;
  int64_t shared_bytes_ = 0;
};

absl::StatusOr<Arena> PrivateMemory(int64_t bytes) {
  ThreadPool alone(1);
  return Arena::Allocate(bytes, alone);
}

// Rank 0 makes an anonymous file, and the others open it through /proc. It has no name to leak when
// a job is killed, and a container's small /dev/shm does not limit it. Fails on a rank that is on
// another host or in another container.
absl::StatusOr<Arena> MapSharedMemory(World& world, int64_t bytes) {
  std::random_device random;
  const std::string name =
      world.AllGatherText(absl::StrCat("lockstep-", absl::Hex(random()), absl::Hex(random())))[0];
  const UniqueFd created(world.rank() == 0 ? memfd_create(name.c_str(), MFD_CLOEXEC) : -1);
  const bool sized = created && ftruncate(created.get(), bytes) == 0;
  const std::string path =
      world.AllGatherText(sized ? absl::StrCat("/proc/", getpid(), "/fd/", created.get()) : "")[0];
  const bool is_near = world.AllGatherText(HostName())[0] == HostName();

  absl::StatusOr<Arena> memory = absl::UnavailableError("rank 0's memory is out of reach");
  std::error_code error;
  if (is_near && absl::StrContains(std::filesystem::read_symlink(path, error).string(), name)) {
    memory = Arena::Share(UniqueFd(open(path.c_str(), O_RDWR | O_CLOEXEC)).get(), bytes);
  }
  return world.Agree(std::move(memory));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Exchange>> Exchange::Create(World& world, int64_t capacity_bytes) {
  capacity_bytes = Arena::Footprint(capacity_bytes);
  const int64_t bytes = CpuWorkspace::SharedBytes(world.size(), capacity_bytes);
  absl::StatusOr<Arena> memory =
      world.size() == 1 ? PrivateMemory(bytes) : MapSharedMemory(world, bytes);
  if (!memory.ok()) return CreateOverMessages(world, capacity_bytes);
  return std::make_unique<SharedMemoryExchange>(*std::move(memory), world, capacity_bytes);
}

absl::StatusOr<std::unique_ptr<Exchange>> Exchange::CreateOverMessages(World& world,
                                                                       int64_t capacity_bytes) {
  capacity_bytes = Arena::Footprint(capacity_bytes);
  ASSIGN_OR_RETURN(Arena memory,
                   PrivateMemory(CpuWorkspace::SharedBytes(world.size(), capacity_bytes)));
  return std::make_unique<MessageExchange>(std::move(memory), world, capacity_bytes);
}

}  // namespace lockstep
