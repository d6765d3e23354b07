#include "worker/scheduler/kv_sizer.h"

#include <algorithm>

namespace lockstep {

KvSizer::KvSizer(const KvPool& pool, absl::Duration idle_time)
    : pool_(pool),
      idle_time_(idle_time),
      committed_(pool.floor_pages),
      ordered_(committed_),
      reach_(pool.ceiling_pages) {}

std::optional<int> KvSizer::Update(Scheduler& scheduler, absl::Time now) {
  const int wanted = pool_.SizeFor(scheduler.NumPagesWanted());
  const int peak = RecentPeak(wanted, now);
  const bool can_grow = committed_ < (now < retry_at_ ? reach_ : pool_.ceiling_pages);
  scheduler.SetCapacity(std::min(peak, committed_), reach_, can_grow);
  if (has_open_order_) return std::nullopt;

  if (peak < committed_ && scheduler.is_within_capacity()) committed_ = peak;
  // After a failure this has the luckier ranks give back what the others could not match.
  const bool grows = can_grow && wanted > committed_ && ordered_ == committed_;
  const int order = grows ? wanted : committed_;
  if (order == ordered_) return std::nullopt;
  has_open_order_ = true;
  return ordered_ = order;
}

void KvSizer::Report(const ResizeProgress& progress, absl::Time now) {
  committed_ = std::min(progress.num_pages, ordered_);
  has_open_order_ = !progress.done;
  if (progress.done && committed_ < ordered_) {
    reach_ = committed_;
    retry_at_ = now + kRetryDelay;
  } else if (committed_ > reach_) {
    reach_ = pool_.ceiling_pages;
  }
}

absl::Time KvSizer::NextShrink() const {
  return peaks_.size() > 1 ? std::max(peaks_.front().expiry, pause_until_) : absl::InfiniteFuture();
}

// The present demand does not age: it has lasted until now, however long the step took.
int KvSizer::RecentPeak(int num_pages, absl::Time now) {
  if (!peaks_.empty()) peaks_.back().expiry = now + idle_time_;
  while (!peaks_.empty() && peaks_.back().num_pages <= num_pages) peaks_.pop_back();
  const auto has_expired = [&] { return !peaks_.empty() && peaks_.front().expiry <= now; };
  if (now >= pause_until_ && has_expired()) {
    while (has_expired()) peaks_.pop_front();
    pause_until_ = now + idle_time_ / kShrinksPerIdleTime;
  }
  peaks_.push_back({num_pages, absl::InfiniteFuture()});
  return peaks_.front().num_pages;
}

}  // namespace lockstep
