// Decides how much of the KV cache has memory behind it. Like the scheduler it is a pure state
// machine: its caller reads the clock, and carries its orders to the ranks and their reports back.
//
// The cache grows to what the scheduler wants, and shrinks to the most that it has wanted within
// the idle time. The scheduler gets a page only once every rank has it, and has left it before any
// rank gives it back.
#pragma once

#include <deque>
#include <optional>

#include <absl/time/time.h>

#include "worker/plan/kv_pool.h"
#include "worker/scheduler/scheduler.h"

namespace lockstep {

// How far the ranks have come with the last order.
struct ResizeProgress {
  int num_pages;  // The least that any of them has.
  bool done;      // All have obeyed, or have failed to.
};

class KvSizer {
 public:
  // After growth has failed, the cache counts as full at that size for this long.
  static constexpr absl::Duration kRetryDelay = absl::Seconds(1);

  // A shrink can cost every stream a step, so a falling load is followed in at most this many.
  static constexpr int kShrinksPerIdleTime = 8;

  KvSizer(const KvPool& pool, absl::Duration idle_time);

  // Call it before each Plan. Sets the scheduler's capacity, and may return an order: the number of
  // pages that every rank should have.
  std::optional<int> Update(Scheduler& scheduler, absl::Time now);

  // While an order is open, call Report before each Update.
  bool has_open_order() const { return has_open_order_; }
  void Report(const ResizeProgress& progress, absl::Time now);

  int num_committed_pages() const { return committed_; }

  // When an Update would next shrink the cache, if nothing else happens.
  absl::Time NextShrink() const;

 private:
  struct Demand {
    int num_pages;
    absl::Time expiry;
  };

  int RecentPeak(int num_pages, absl::Time now);

  const KvPool pool_;
  const absl::Duration idle_time_;
  std::deque<Demand> peaks_;  // Ever later and ever smaller.
  int committed_;
  int ordered_;
  int reach_;  // Where growth last failed, until it has got further. Otherwise the ceiling.
  bool has_open_order_ = false;
  absl::Time retry_at_ = absl::InfinitePast();
  absl::Time pause_until_ = absl::InfinitePast();
};

}  // namespace lockstep
