// A job's ranks as the coordinator sees them, and the clock, which moves only while it waits.
//
// Each rank resizes its memory at its own pace, as MemoryKeeper does. They hold shards of the same
// pages, so one model stands for them all, and has the pages that every one of them has.
#pragma once

#include <deque>
#include <vector>

#include <absl/time/time.h>

#include "tests/scheduler/simulation/fake_model.h"
#include "tests/scheduler/simulation/scenario.h"
#include "worker/scheduler/kv_sizer.h"

namespace lockstep::simulation {

class FakeRanks {
 public:
  // Both must outlive it.
  FakeRanks(const Scenario& scenario, Dice& dice);

  absl::Time now() const { return now_; }
  void SleepUntil(absl::Time time);

  // A step runs as late as it can, at the end of its Wait.
  void Launch(const StepPlan& plan) { in_flight_.push_back(plan); }
  std::vector<ReadoutResult> Wait();

  void ResizeKv(int num_pages);
  ResizeProgress Survey() const;
  absl::Time NextChange() const;  // In what a survey finds.
  int most_pages() const;

 private:
  struct Memory {
    int num_pages;
    absl::Time next_change = absl::InfiniteFuture();  // Finite while it is resizing.
  };

  void Change(int rank);

  const Scenario& scenario_;
  Dice& dice_;
  absl::Time now_ = kStart;
  PagedModel model_;
  std::deque<StepPlan> in_flight_;
  std::vector<Memory> memory_;  // By rank.
  int target_pages_ = 0;
};

}  // namespace lockstep::simulation
