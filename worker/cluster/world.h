#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "worker/base/pulse.h"
#include "worker/base/status.h"

namespace lockstep {

// A way to the other ranks that works when collectives do not. Any thread may use it.
class Lifeline {
 public:
  // Rank 0 wakes the followers for the broadcast of that number. A follower sleeps until then, or
  // returns false when time is up.
  virtual void Ring(int64_t number) = 0;
  virtual bool SleepUntilRung(int64_t number, absl::Duration timeout) = 0;

  // Has the job ended. It does not return.
  virtual void Abandon(const absl::Status& failure) = 0;

 protected:
  ~Lifeline() = default;
};

// The ranks of one job. Every rank must make the same calls in the same order, from one thread.
// No call holds a core for long while it waits.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Replaces `message` with rank 0's.
  virtual void Broadcast(std::vector<std::byte>& message) = 0;

  // `all` receives every rank's `own`, in the order of ranks. All are of one size.
  virtual void AllGather(std::span<const std::byte> own, std::byte* all) = 0;

  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> AllGatherValue(const T& own) {
    std::vector<T> all(size());
    AllGather(std::as_bytes(std::span(&own, 1)), reinterpret_cast<std::byte*>(all.data()));
    return all;
  }

  std::vector<std::string> AllGatherText(absl::string_view own);

  void Barrier() { AllGatherValue(char{}); }

  // The first failure of any rank, on every rank, so that they go on together or stop together.
  absl::Status Agree(const absl::Status& own);

  template <typename T>
  absl::StatusOr<T> Agree(absl::StatusOr<T> own) {
    RETURN_IF_ERROR(Agree(own.status()));
    return own;
  }

  // Ends the job for a failure that the others cannot be told of, since they may be stuck waiting
  // for this rank. Any thread may call it.
  [[noreturn]] void Abandon(const absl::Status& failure) const;

  void set_lifeline(Lifeline* lifeline) { lifeline_ = lifeline; }
  Pulse& pulse() const { return pulse_; }

 protected:
  Lifeline* lifeline() const { return lifeline_; }  // It may be null.

 private:
  std::atomic<Lifeline*> lifeline_ = nullptr;
  Pulse& pulse_ = process_pulse;  // Bound here, since the CUDA module would name its own copy.
};

// A world of one.
std::unique_ptr<World> SoloWorld();

}  // namespace lockstep
