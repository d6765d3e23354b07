#include "worker/scheduler/kv_sizer.h"

#include <algorithm>

namespace lockstep {

KvSizer::KvSizer(const KvPool& pool, absl::Duration idle_time)
    : pool_(pool), idle_time_(idle_time), committed_(pool.floor_pages), ordered_(committed_) {}

std::optional<int> KvSizer::Update(Scheduler& scheduler, absl::Time now) {
  const int wanted = pool_.SizeFor(scheduler.NumPagesWanted());
  const int peak = RecentPeak(wanted, now);
  const bool can_grow = committed_ < pool_.ceiling_pages && now >= retry_at_;
  scheduler.SetCapacity(std::min(peak, committed_), can_grow);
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
  if (progress.done && committed_ < ordered_) retry_at_ = now + kRetryDelay;
}

absl::Time KvSizer::NextShrink() const {
  return peaks_.size() > 1 ? peaks_.front().expiry : absl::InfiniteFuture();
}

// The present demand does not age: it has lasted until now, however long the step took.
int KvSizer::RecentPeak(int num_pages, absl::Time now) {
  if (!peaks_.empty()) peaks_.back().expiry = now + idle_time_;
  while (!peaks_.empty() && peaks_.back().num_pages <= num_pages) peaks_.pop_back();
  while (!peaks_.empty() && peaks_.front().expiry <= now) peaks_.pop_front();
  peaks_.push_back({num_pages, absl::InfiniteFuture()});
  return peaks_.front().num_pages;
}

}  // namespace lockstep
