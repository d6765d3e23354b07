// What carries the bytes of the stand-in for NCCL between ranks, be they threads or processes.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace lockstep::emulator {

// One rank's end. In each round, every rank posts a message and then reads everyone's. No call
// waits, and a rank needs nothing more from a peer than that it has posted.
//
// The memory is an anonymous file that peers open through /proc, so killed ranks leave nothing.
// HasEveryoneJoined() is for any thread, and the rounds are for one.
class Fabric {
 public:
  // The contents of an ncclUniqueId.
  struct Address {
    pid_t pid;
    int fd;
    uint64_t nonce;  // Part of the file's name, since pids and descriptors are reused.
  };

  // This process holds the file open until one of its ranks sees that everyone has joined.
  static Address Create();

  // Null if the address leads nowhere.
  static std::unique_ptr<Fabric> Join(const Address& address, int num_ranks, int rank);

  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric();

  bool HasEveryoneJoined();

  // Starts the next round, once everyone has posted in the last. `label` says what the round is.
  void Post(const std::string& label, const void* data, size_t bytes);

  // A peer that has posted another label is a fault.
  bool HasEveryonePosted() const;

  // What `rank` posted in this round. Valid until this rank posts again.
  const std::byte* Message(int rank) const;

 private:
  struct Mailbox;
  struct Shared;

  Fabric(const Address& address, Shared* shared, int num_ranks, int rank)
      : address_(address), shared_(shared), num_ranks_(num_ranks), rank_(rank) {}

  static size_t MappedBytes(int num_ranks);

  const Address address_;
  Shared* const shared_;
  const int num_ranks_;
  const int rank_;
  uint64_t round_ = 0;
};

}  // namespace lockstep::emulator
