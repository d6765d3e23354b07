// Ends the job when a rank dies, freezes, is cut off or hangs.
//
// Each rank has a thread for this, which touches neither MPI nor the device, and a follower's has a
// socket to rank 0's. They send heartbeats both ways, and rank 0 gives the verdict. If that is the
// one at fault, a follower does. Then every process exits by itself, with no help from mpirun.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <absl/base/thread_annotations.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "worker/cluster/death.h"
#include "worker/cluster/jury.h"
#include "worker/cluster/link.h"
#include "worker/cluster/world.h"

namespace lockstep {

// One for a process.
class Watcher final : public Lifeline {
 public:
  // Runs on the watcher's thread, on one rank of the job, whatever the other threads are doing.
  // When it returns, or has taken three seconds, the process ends.
  using OnVerdict = std::function<void(const absl::Status& verdict)>;

  // Collective. `world` must outlive the watcher.
  static absl::StatusOr<std::unique_ptr<Watcher>> Start(World& world, Deadlines deadlines,
                                                        OnVerdict on_verdict);

  // Collective, and on the world's thread: the ranks agree that to leave is no longer to die.
  ~Watcher();

  // Collective too. From now on, the OrdersFromSignals of every rank arrive at those of rank 0.
  void RelaySignals();

  void Ring(int64_t number) override;
  bool SleepUntilRung(int64_t number, absl::Duration timeout) override;
  [[noreturn]] void Abandon(const absl::Status& failure) override;

 private:
  struct Process {
    std::string host;
    pid_t pid;
    bool is_near;  // Its pid means the same here.
  };

  Watcher(World& world, std::vector<Process> processes, std::vector<std::string> hosts,
          std::vector<UniqueFd> sockets, Deadlines deadlines, OnVerdict on_verdict);

  void Run();
  absl::Duration Beat();
  std::vector<int> AwaitInput(absl::Duration timeout);
  void ReadFrom(int rank);
  void Obey(int rank, const Message& message);
  void NoteFailure(int rank, const absl::Status& failure);
  void SendToAll(const Message& message);
  void Wake() const;
  bool SpeaksForRankZero() const;
  [[noreturn]] void Pronounce(const Verdict& verdict,
                              absl::StatusCode code = absl::StatusCode::kUnavailable);
  [[noreturn]] void Leave(int frozen_rank);
  [[noreturn]] void Exit(int frozen_rank) const;

  World& world_;
  const int rank_;
  const std::vector<Process> processes_;  // By rank.
  const Deadlines deadlines_;
  const OnVerdict on_verdict_;
  std::map<int, Link> links_;  // By the peer's rank.
  Pipe wake_;
  std::atomic<int> orders_fd_ = -1;
  std::atomic<bool> dismissed_ = false;

  absl::Mutex mutex_;
  int64_t last_rung_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status own_failure_ ABSL_GUARDED_BY(mutex_);

  // For the watcher's thread.
  Jury jury_;
  OomWitness oom_;
  absl::Status failure_;  // The first that any rank has owned up to.
  absl::Duration failure_age_;

  std::thread thread_;
};

}  // namespace lockstep
