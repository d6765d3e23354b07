#include "worker/engine/coordinator.h"

#include <algorithm>
#include <utility>

#include <absl/time/clock.h>

#include "worker/base/status.h"

namespace lockstep {

Coordinator::Coordinator(Rank& rank)
    : rank_(rank), scheduler_(rank.job().limits, rank.job().kv, rank.job().pool.ceiling_pages) {
  const absl::MutexLock lock(&mutex_);
  PublishLoad();
}

absl::Status Coordinator::Run() {
  absl::Status status;
  while (ReadMailbox() && (status = Step()).ok()) Deliver();

  Stop(absl::ZeroDuration());
  ReadMailbox();
  const absl::Status reason = absl::UnavailableError(
      status.ok() ? "the server is shutting down; send the request again" : status.message());
  for (const auto& [id, listener] : listeners_) Abort(id, reason);
  Deliver();
  return status.ok() ? rank_.DismissFollowers() : status;
}

// Sleeps while there is nothing to do. Returns false when it is time to stop.
bool Coordinator::ReadMailbox() {
  const bool idle = listeners_.empty() && scheduler_.num_steps_in_flight() == 0;
  const absl::MutexLock lock(&mutex_);
  if (idle) mutex_.Await(absl::Condition(this, &Coordinator::HasMail));
  for (Arrival& arrival : arrivals_) {
    scheduler_.Add(arrival.id, std::move(arrival.request));
    listeners_.emplace(arrival.id, std::move(arrival.listener));
  }
  for (const RequestId id : cancellations_) {
    Abort(id, absl::CancelledError("the request was cancelled"));
  }
  arrivals_.clear();
  cancellations_.clear();
  PublishLoad();
  return !stop_by_ || (!listeners_.empty() && absl::Now() < *stop_by_);
}

bool Coordinator::HasMail() const {
  return !arrivals_.empty() || !cancellations_.empty() || stop_by_;
}

// Launches a step if there is one, and waits for an earlier one unless the device can take more.
absl::Status Coordinator::Step() {
  if (scheduler_.Plan(plan_)) {
    {
      const absl::MutexLock lock(&mutex_);
      PublishLoad();
    }
    RETURN_IF_ERROR(rank_.Launch(plan_));
    if (scheduler_.num_steps_in_flight() < rank_.pipeline_depth()) return absl::OkStatus();
  }
  if (scheduler_.num_steps_in_flight() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto results, rank_.Wait());
  scheduler_.Commit(results, updates_);
  return absl::OkStatus();
}

void Coordinator::Abort(RequestId id, const absl::Status& reason) {
  if (!scheduler_.Remove(id)) return;
  updates_.push_back({.id = id, .finish = FinishReason::kError, .error = reason});
}

void Coordinator::Deliver() {
  {
    // First, so that whoever hears that a request has ended also sees its pages free.
    const absl::MutexLock lock(&mutex_);
    PublishLoad();
  }
  for (RequestUpdate& update : updates_) {
    const auto listener = listeners_.find(update.id);
    const bool is_last = update.finish.has_value();
    listener->second(std::move(update));
    if (is_last) listeners_.erase(listener);
  }
  updates_.clear();
}

void Coordinator::PublishLoad() {
  load_ = {.num_running = scheduler_.num_running(),
           .num_waiting = scheduler_.num_waiting() + static_cast<int>(arrivals_.size()),
           .num_kv_pages = scheduler_.pages().size(),
           .num_kv_pages_used = scheduler_.pages().num_used(),
           .num_steps = scheduler_.num_steps(),
           .num_preemptions = scheduler_.num_preemptions()};
}

void Coordinator::Stop(absl::Duration grace) {
  const absl::MutexLock lock(&mutex_);
  stop_by_ = std::min(stop_by_.value_or(absl::InfiniteFuture()), absl::Now() + grace);
}

absl::StatusOr<RequestId> Coordinator::Submit(Request request, Listener listener) {
  RETURN_IF_ERROR(ValidateRequest(request, limits()));
  const absl::MutexLock lock(&mutex_);
  if (stop_by_) return absl::UnavailableError("the server is shutting down");
  if (load_.num_waiting >= kMaxWaitingRequests) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kMaxWaitingRequests, " requests are waiting already; try again later"));
  }
  ++load_.num_waiting;
  arrivals_.push_back({next_id_, std::move(request), std::move(listener)});
  return next_id_++;
}

void Coordinator::Cancel(RequestId id) {
  const absl::MutexLock lock(&mutex_);
  cancellations_.push_back(id);
}

RequestLimits Coordinator::limits() const {
  return {rank_.job().config.vocab_size, rank_.job().limits.max_model_len};
}

EngineLoad Coordinator::load() const {
  const absl::MutexLock lock(&mutex_);
  return load_;
}

}  // namespace lockstep
