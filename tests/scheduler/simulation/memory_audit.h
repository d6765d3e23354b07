// Holds the size of the cache to its promises: no page is used before every rank has it, and memory
// is taken only for live requests, kept for the idle time, and then given back.
#pragma once

#include <map>
#include <optional>

#include <absl/time/time.h>

#include "tests/scheduler/simulation/fake_ranks.h"
#include "tests/scheduler/simulation/scenario.h"
#include "tests/scheduler/simulation/server.h"
#include "worker/scheduler/scheduler.h"

namespace lockstep::simulation {

class MemoryAudit {
 public:
  // All must outlive it.
  MemoryAudit(const Scenario& scenario, const Scheduler& scheduler, const FakeRanks& ranks,
              Tally& tally);

  // After KvSizer's Report, after its Update, and before the loop sleeps.
  void Surveyed();
  void Updated(std::optional<int> order);
  void Sleeping(absl::Time until) const;

  bool is_resizing() const { return open_order_.has_value(); }
  bool is_growing() const { return open_order_ > ranks_.Survey().num_pages; }

  // Whether growth from the present capacity has failed within the retry delay.
  bool has_just_failed() const;

 private:
  // For each size, when it was last seen.
  using History = std::map<int, absl::Time>;

  int MostJustified() const;
  void CheckOrder(int order);
  absl::Time Deadline() const;
  absl::Time Expiry(const History& history, int least_size) const;

  const Scenario& scenario_;
  const Scheduler& scheduler_;
  const FakeRanks& ranks_;
  Tally& tally_;

  std::optional<int> open_order_;
  absl::Time failure_time_ = absl::InfinitePast();
  int failure_pages_ = 0;
  int justified_pages_;  // As of the last Update.
  History justified_;
  History used_;
  int num_turns_overdue_ = 0;
};

}  // namespace lockstep::simulation
