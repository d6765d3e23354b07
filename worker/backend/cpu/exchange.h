#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <absl/status/statusor.h>

#include "worker/base/arena.h"
#include "worker/cluster/world.h"

namespace lockstep {

// The CPU's one collective: every rank shows a buffer to all the others.
//
// A matmul writes its output straight to the outbox, and the next kernel reads the ranks' outputs
// where they lie, so on one host an all-reduce costs one barrier and no copy. Readers add in the
// order of ranks, so a sum does not depend on the size of the batch, as MPI's does.
class Exchange {
 public:
  // Over shared memory if all ranks can reach it, else over messages. Collective.
  static absl::StatusOr<std::unique_ptr<Exchange>> Create(World& world, int64_t capacity_bytes);

  // The same, always over messages. It takes as much memory, so a plan holds wherever ranks land.
  static absl::StatusOr<std::unique_ptr<Exchange>> CreateOverMessages(World& world,
                                                                      int64_t capacity_bytes);

  virtual ~Exchange() = default;

  virtual bool is_shared_memory() const { return false; }
  int64_t allocated_bytes() const { return memory_.bytes_taken() + memory_.bytes_left(); }

  // Where to write what the next Share will show. Writing does not disturb the inboxes.
  template <typename T>
  T* outbox() {
    return reinterpret_cast<T*>(Outbox());
  }

  // Returns when every rank has called it, with the same number of bytes.
  virtual void Share(int64_t bytes) = 0;

  // What `rank` showed in the last Share. Valid until the next.
  template <typename T>
  const T* inbox(int rank) const {
    return reinterpret_cast<const T*>(Inbox(rank));
  }

 protected:
  explicit Exchange(Arena memory) : memory_(std::move(memory)) {}

  Arena memory_;

 private:
  virtual std::byte* Outbox() = 0;
  virtual const std::byte* Inbox(int rank) const = 0;
};

}  // namespace lockstep
