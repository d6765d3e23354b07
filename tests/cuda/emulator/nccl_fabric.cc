#include "tests/cuda/emulator/nccl_fabric.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <random>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "tests/cuda/emulator/emulator.h"

namespace lockstep::emulator {
namespace {

constexpr int kMaxRanks = 16;
constexpr size_t kMaxMessageBytes = size_t{256} << 20;  // Only the pages in use cost memory.

std::string FileName(uint64_t nonce) { return absl::StrCat("emulated-nccl-", nonce, "."); }

}  // namespace

// Rounds alternate between two messages. A rank can be only one round ahead of any other, so it
// never overwrites one that is still being read.
struct Fabric::Mailbox {
  std::atomic<bool> joined;
  std::atomic<uint64_t> last_round;
  char labels[2][128];
  alignas(64) std::byte messages[2][kMaxMessageBytes];
};

// A new file's zeros are its first state. Each rank maps only the mailboxes in use.
struct Fabric::Shared {
  std::atomic<int> num_ranks;
  std::atomic<int> num_joined;
  std::atomic<bool> closed;
  Mailbox mailboxes[kMaxRanks];
};

size_t Fabric::MappedBytes(int num_ranks) {
  return sizeof(Shared) - (kMaxRanks - num_ranks) * sizeof(Mailbox);
}

Fabric::Address Fabric::Create() {
  const uint64_t nonce = std::random_device()();
  const int fd = memfd_create(FileName(nonce).c_str(), MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, sizeof(Shared)) != 0) {
    Fault(absl::StrCat("cannot make memory for the emulated NCCL: ", std::strerror(errno)));
  }
  return {.pid = getpid(), .fd = fd, .nonce = nonce};
}

std::unique_ptr<Fabric> Fabric::Join(const Address& address, int num_ranks, int rank) {
  if (num_ranks > kMaxRanks) Fault(absl::StrCat("NCCL is emulated up to ", kMaxRanks, " ranks"));
  const std::string path = absl::StrCat("/proc/", address.pid, "/fd/", address.fd);
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path, error);
  if (!absl::StrContains(target, FileName(address.nonce))) return nullptr;
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return nullptr;
  void* memory = mmap(nullptr, MappedBytes(num_ranks), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, MappedBytes(num_ranks), MADV_DONTDUMP);  // A core dump would fill every page.

  // nccl.h: each rank is unique within a communicator.
  auto* shared = static_cast<Shared*>(memory);
  if (const int other = shared->num_ranks.exchange(num_ranks); other != 0 && other != num_ranks) {
    Fault(absl::StrCat("NCCL's ranks disagree on whether they are ", other, " or ", num_ranks));
  }
  if (shared->mailboxes[rank].joined.exchange(true)) {
    Fault(absl::StrCat("rank ", rank, " joined a communicator twice"));
  }
  ++shared->num_joined;
  return std::unique_ptr<Fabric>(new Fabric(address, shared, num_ranks, rank));
}

Fabric::~Fabric() { munmap(shared_, MappedBytes(num_ranks_)); }

bool Fabric::HasEveryoneJoined() {
  if (shared_->num_joined < num_ranks_) return false;
  if (address_.pid == getpid() && !shared_->closed.exchange(true)) close(address_.fd);
  return true;
}

void Fabric::Post(const std::string& label, const void* data, size_t bytes) {
  if (bytes > kMaxMessageBytes) Fault(label + " is too large for the emulated NCCL");
  Mailbox& mailbox = shared_->mailboxes[rank_];
  const uint64_t side = ++round_ % 2;
  mailbox.labels[side][label.copy(mailbox.labels[side], sizeof(mailbox.labels[side]) - 1)] = '\0';
  std::copy_n(static_cast<const std::byte*>(data), bytes, mailbox.messages[side]);
  mailbox.last_round = round_;
}

bool Fabric::HasEveryonePosted() const {
  const char* ours = shared_->mailboxes[rank_].labels[round_ % 2];
  int num_posted = 0;
  for (int peer = 0; peer < num_ranks_; ++peer) {
    if (shared_->mailboxes[peer].last_round < round_) continue;
    const char* theirs = shared_->mailboxes[peer].labels[round_ % 2];
    if (std::strcmp(ours, theirs) != 0) {
      Fault(absl::StrCat("collective ", round_, " is ", ours, " on rank ", rank_, " but ", theirs,
                         " on rank ", peer));
    }
    ++num_posted;
  }
  return num_posted == num_ranks_;
}

const std::byte* Fabric::Message(int rank) const {
  return shared_->mailboxes[rank].messages[round_ % 2];
}

}  // namespace lockstep::emulator
