// What a rank's working threads show of themselves, so that another thread can tell a slow rank
// from a stuck one.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>

namespace lockstep {

enum class Phase : uint8_t {
  kStarting,
  kFetching,
  kOpeningDevice,
  kLoading,
  kWarmingUp,
  kConnectingGpus,  // It has deadlines of its own.
  kStepping,
  kIdle,  // Rank 0 waits for a request.
  kStopping,
};

struct Vitals {
  Phase phase = Phase::kStarting;
  bool moved = false;  // Since the last reading.
  bool awaits_peers = false;
  bool awaits_device = false;
  uint32_t device_mark = 0;  // How far into its present step the GPU has come.
};

class Pulse {
 public:
  // Says that some work has been done. Any thread may, as often as it likes: between two readings
  // only the first call writes, so threads do not fight for the cache line.
  void Beat() {
    if (!moved_.load(std::memory_order_relaxed)) moved_.store(true, std::memory_order_relaxed);
  }

  // The rest, but for Read, is for the thread that makes the collective calls.

  // Returns the phase that has ended.
  Phase Enter(Phase phase) {
    Beat();
    return phase_.exchange(phase, std::memory_order_relaxed);
  }

  // Lasts for a wait. Its end is progress.
  class Waiting {
   public:
    Waiting(Pulse& pulse, std::atomic<bool>& flag) : pulse_(pulse), flag_(flag) {
      flag_.store(true, std::memory_order_relaxed);
    }
    Waiting(const Waiting&) = delete;
    ~Waiting() {
      flag_.store(false, std::memory_order_relaxed);
      pulse_.Beat();
    }

   private:
    Pulse& pulse_;
    std::atomic<bool>& flag_;
  };
  [[nodiscard]] Waiting AwaitPeers() { return {*this, awaits_peers_}; }
  [[nodiscard]] Waiting AwaitDevice() { return {*this, awaits_device_}; }

  // `mark` is host memory that a GPU writes to as it works, or null once that is to be freed.
  void FollowDevice(const volatile uint32_t* mark) {
    const std::lock_guard lock(mutex_);
    device_mark_ = mark;
  }

  // For one thread.
  Vitals Read() {
    const std::lock_guard lock(mutex_);
    const uint32_t mark = device_mark_ ? *device_mark_ : 0;
    const bool device_moved = std::exchange(last_mark_, mark) != mark;
    return {phase_, moved_.exchange(false) || device_moved, awaits_peers_, awaits_device_, mark};
  }

 private:
  alignas(64) std::atomic<bool> moved_ = false;

  alignas(64) std::atomic<Phase> phase_ = Phase::kStarting;
  std::atomic<bool> awaits_peers_ = false;
  std::atomic<bool> awaits_device_ = false;

  std::mutex mutex_;
  const volatile uint32_t* device_mark_ = nullptr;
  uint32_t last_mark_ = 0;
};

// The CUDA module has a copy that nobody reads, so it must ask its World instead.
inline constinit Pulse process_pulse;

}  // namespace lockstep
