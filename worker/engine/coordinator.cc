#include "worker/engine/coordinator.h"

#include <algorithm>
#include <utility>

#include <absl/time/clock.h>
#include <glog/logging.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// How often rank 0 asks the others about their memory: while it waits for them to resize, while it
// serves, and while it rests.
constexpr absl::Duration kResizingSurveyPeriod = absl::Microseconds(200);
constexpr absl::Duration kBusySurveyPeriod = absl::Seconds(1);
constexpr absl::Duration kIdleSurveyPeriod = absl::Seconds(3);

// Until they have been measured. On a GPU rows are nearly free, but a step with guesses has no
// graph and nothing queued behind it. On a CPU, the fewer bytes the weights have, the less
// arithmetic hides behind reading them.
GuessCosts CostsOfGuessing(const JobPlan& job) {
  if (job.device == Device::kCuda) return {.row = 0.02F, .step = 0.4F};
  return {.row = job.ranks[0].weights.largest_quantized > 0 ? 0.25F : 0.15F};
}

}  // namespace

Coordinator::Coordinator(Rank& rank)
    : rank_(rank),
      scheduler_(rank.job().limits, rank.job().kv, rank.job().pool,
                 rank.options().enable_prefix_caching, rank.options().speculation,
                 CostsOfGuessing(rank.job())),
      sizer_(rank.job().pool, absl::Seconds(rank.options().kv_idle_seconds)),
      memory_(rank.measured_memory()) {
  const absl::MutexLock lock(&mutex_);
  PublishLoad();
}

absl::Status Coordinator::Run() {
  rank_.pulse().Enter(Phase::kStepping);
  absl::StatusOr<bool> moved = true;
  bool was_idle = true;
  while (moved.ok() && ReadMailbox(*moved ? absl::InfinitePast() : NextChore())) {
    if (was_idle) rank_.ForgetRest();
    const absl::Time now = absl::Now();
    rank_.TendProfile(now);
    if (const auto line = log_.Tick(load(), now)) LOG(INFO) << *line;
    TendMemory(now);
    moved = Step();
    Deliver();
    was_idle = clients_.empty() && scheduler_.num_steps_in_flight() == 0;
  }

  Stop(absl::ZeroDuration());
  ReadMailbox(absl::InfinitePast());
  const absl::Status reason =
      absl::UnavailableError(moved.ok() ? "the server is shutting down; send the request again"
                                        : moved.status().message());
  for (const auto& [id, client] : clients_) Abort(id, reason);
  Deliver();
  return moved.ok() ? rank_.DismissFollowers() : moved.status();
}

// Returns false when it is time to stop.
bool Coordinator::ReadMailbox(absl::Time wait_until) {
  const absl::MutexLock lock(&mutex_);
  if (wait_until != absl::InfinitePast()) {
    const Interlude sleeping(rank_.host_stopwatch(), Activity::kWaiting);
    rank_.pulse().Enter(Phase::kIdle);
    mutex_.AwaitWithDeadline(absl::Condition(this, &Coordinator::HasMail), wait_until);
    rank_.pulse().Enter(Phase::kStepping);
  }
  for (Arrival& arrival : arrivals_) {
    scheduler_.Add(arrival.id, std::move(arrival.request));
    clients_.emplace(arrival.id, Client{std::move(arrival.listener)});
  }
  for (const RequestId id : cancellations_) {
    Abort(id, absl::CancelledError("the request was cancelled"));
  }
  arrivals_.clear();
  cancellations_.clear();
  PublishLoad();
  return !stop_by_ || (!clients_.empty() && absl::Now() < *stop_by_);
}

bool Coordinator::HasMail() const {
  return !arrivals_.empty() || !cancellations_.empty() || stop_by_;
}

void Coordinator::TendMemory(absl::Time now) {
  if (sizer_.has_open_order() || now >= next_survey_) {
    rank_.SurveyMemory();
    next_survey_ = now + (clients_.empty() ? kIdleSurveyPeriod : kBusySurveyPeriod);
    const std::vector<MemoryReport>& reports = rank_.memory_reports();
    if (sizer_.has_open_order()) {
      sizer_.Report({std::ranges::min(reports, {}, &MemoryReport::num_kv_pages).num_kv_pages,
                     std::ranges::none_of(reports, &MemoryReport::is_resizing)},
                    now);
    }
    const absl::MutexLock lock(&mutex_);
    memory_ = rank_.measured_memory();
  }
  if (const std::optional<int> num_pages = sizer_.Update(scheduler_, now)) {
    rank_.ResizeKv(*num_pages);
  }
}

// Launches a step if there is one, and waits for an earlier one unless the device can take more.
// Returns false if there was nothing to do.
absl::StatusOr<bool> Coordinator::Step() {
  if (scheduler_.Plan(plan_, updates_)) {
    NoteNewcomers();
    {
      const absl::MutexLock lock(&mutex_);
      PublishLoad();
    }
    RETURN_IF_ERROR(rank_.Launch(plan_));
    if (scheduler_.num_steps_in_flight() < rank_.pipeline_depth()) return true;
  }
  if (scheduler_.num_steps_in_flight() == 0) return !updates_.empty();
  ASSIGN_OR_RETURN(const auto results, rank_.Wait());
  const absl::Time now = absl::Now();
  scheduler_.Commit(results, updates_, now - std::exchange(last_commit_, now));
  return true;
}

// Requests begin in order of age, so those that just have are the youngest that run.
void Coordinator::NoteNewcomers() {
  const Scheduler::Queue& running = scheduler_.running();
  for (auto youngest = running.rbegin(); youngest != running.rend(); ++youngest) {
    std::optional<absl::Time>& began = clients_.at(youngest->first).began;
    if (began) return;
    began = absl::Now();
  }
}

absl::Time Coordinator::NextChore() const {
  if (sizer_.has_open_order()) return absl::Now() + kResizingSurveyPeriod;
  return std::min(next_survey_, sizer_.NextShrink());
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
  const absl::Time now = absl::Now();
  for (RequestUpdate& update : updates_) {
    const auto client = clients_.find(update.id);
    update.began = client->second.began;
    update.time = now;
    const bool is_last = update.finish.has_value();
    client->second.listener(std::move(update));
    if (is_last) clients_.erase(client);
  }
  updates_.clear();
}

void Coordinator::PublishLoad() {
  load_ = scheduler_.load();
  load_.num_waiting += static_cast<int>(arrivals_.size());
  load_.num_kv_pages_committed = sizer_.num_committed_pages();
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
    // `lockstep batch` retries on the word "later".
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

std::vector<MeasuredMemory> Coordinator::memory() const {
  const absl::MutexLock lock(&mutex_);
  return memory_;
}

}  // namespace lockstep
