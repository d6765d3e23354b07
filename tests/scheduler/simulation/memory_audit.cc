#include "tests/scheduler/simulation/memory_audit.h"

#include <algorithm>

#include <glog/logging.h>

namespace lockstep::simulation {
namespace {

// For compaction, and for the steps in flight to end.
constexpr int kMaxTurnsOverdue = 12;

}  // namespace

MemoryAudit::MemoryAudit(const Scenario& scenario, const Scheduler& scheduler,
                         const FakeRanks& ranks, Tally& tally)
    : scenario_(scenario),
      scheduler_(scheduler),
      ranks_(ranks),
      tally_(tally),
      justified_pages_(scenario.pool.floor_pages) {}

void MemoryAudit::Surveyed() {
  const auto [num_pages, done] = ranks_.Survey();
  if (!done) return;
  if (num_pages < *open_order_) {
    failure_time_ = ranks_.now();
    failure_pages_ = num_pages;
    ++tally_[ranks_.most_pages() > num_pages ? "growth fails on some ranks" : "growth fails"];
  } else if (failure_pages_ > 0 && num_pages > failure_pages_) {
    failure_pages_ = 0;
    ++tally_["growth after a failure"];
  }
  open_order_.reset();
}

void MemoryAudit::Updated(std::optional<int> order) {
  const EngineLoad load = scheduler_.load();
  const int capacity = load.num_kv_pages_committed;
  const absl::Time now = ranks_.now();
  CHECK_LE(capacity, ranks_.Survey().num_pages) << "some rank lacks pages that are in use";
  CHECK_LE(load.num_kv_pages_used + load.num_kv_pages_cached, capacity);

  justified_[justified_pages_] = now;  // It has lasted until now.
  justified_[justified_pages_ = MostJustified()] = now;
  used_[load.num_kv_pages_used] = now;
  CHECK_LE(Expiry(used_, capacity + 1), now) << "it shrank before the idle time was over";

  if (order) CheckOrder(*order);
  const bool is_overdue =
      ranks_.most_pages() > justified_pages_ && !is_resizing() && Deadline() <= now;
  num_turns_overdue_ = is_overdue ? num_turns_overdue_ + 1 : 0;
  CHECK_LE(num_turns_overdue_, kMaxTurnsOverdue) << "it keeps memory past the idle time";
}

void MemoryAudit::CheckOrder(int order) {
  open_order_ = order;
  const int num_pages = ranks_.Survey().num_pages;
  if (order > num_pages) {
    CHECK_LE(order, justified_pages_) << "it grows by more than live requests could use";
    ++tally_["growth"];
  } else if (order < num_pages) {
    ++tally_[scheduler_.running().empty() ? "shrink at rest" : "shrink under load"];
    if (scheduler_.num_steps_in_flight() > 0) ++tally_["shrink with a step in flight"];
  }
}

void MemoryAudit::Sleeping(absl::Time until) const {
  if (is_resizing() || ranks_.most_pages() == scenario_.pool.floor_pages) return;
  CHECK_LE(until, Deadline()) << "it sleeps past the idle time";
}

bool MemoryAudit::has_just_failed() const {
  return ranks_.now() < failure_time_ + KvSizer::kRetryDelay &&
         scheduler_.load().num_kv_pages_committed == failure_pages_;
}

// What as many requests as there are slots would need, a block from now, if they shared nothing.
int MemoryAudit::MostJustified() const {
  int64_t num_pages = 0;
  int num_slots = scenario_.limits.max_num_seqs;
  for (const auto* queue : {&scheduler_.running(), &scheduler_.waiting()}) {
    for (const auto& [id, sequence] : *queue) {
      if (num_slots-- > 0) num_pages += scenario_.layout.PagesFor(sequence.length + kBlockTokens);
    }
  }
  return scenario_.pool.SizeFor(num_pages);
}

// When the ranks should have less than they have now.
absl::Time MemoryAudit::Deadline() const {
  return Expiry(justified_, ranks_.most_pages()) +
         scenario_.idle_time / KvSizer::kShrinksPerIdleTime;
}

absl::Time MemoryAudit::Expiry(const History& history, int least_size) const {
  absl::Time last = absl::InfinitePast();
  for (auto seen = history.lower_bound(least_size); seen != history.end(); ++seen) {
    last = std::max(last, seen->second);
  }
  return last + scenario_.idle_time;
}

}  // namespace lockstep::simulation
