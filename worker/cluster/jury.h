// Decides from what a rank hears of the others whether the job has failed, and whose fault that is.
// It has no socket, thread or clock of its own.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "worker/base/pulse.h"

namespace lockstep {

struct Deadlines {
  absl::Duration step;      // Without progress on any rank.
  absl::Duration start_up;  // The same before the first step, or after the last.

  // Early enough that the job is gone by the step deadline.
  absl::Duration silence() const { return step - std::min(step / 3, absl::Seconds(10)); }
  absl::Duration heartbeat() const { return std::min(step / 20, absl::Milliseconds(500)); }
};

struct Verdict {
  std::string line;
  int frozen_rank = -1;  // It cannot be relied on to exit.
};

// Rank 0's jury hears every rank, itself too. A follower's hears only rank 0, and judges no hangs.
class Jury {
 public:
  Jury(std::vector<std::string> hosts, int own_rank, Deadlines deadlines);

  // A longer time than a few heartbeats counts as no more than that: this process was not running,
  // and most likely the whole job was suspended.
  void Pass(absl::Duration time);

  void Hear(int rank, const Vitals& vitals);

  std::optional<Verdict> Judge() const;

  // "rank 2 on node7"
  std::string Name(int rank) const;

  // For a rank that has left the job. `how` is "crashed", for example.
  Verdict Departure(int rank, const std::string& how) const;

 private:
  struct Witness {
    Vitals vitals;
    absl::Duration silent_for;
  };

  std::string Names(const std::vector<int>& ranks) const;
  Verdict Silence(int rank) const;
  std::optional<Verdict> JudgeHang() const;

  const std::vector<std::string> hosts_;
  const int own_rank_;
  const Deadlines deadlines_;
  std::vector<Witness> witnesses_;  // By rank.
  absl::Duration still_for_;
};

}  // namespace lockstep
