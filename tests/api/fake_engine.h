#pragma once

#include <deque>
#include <utility>
#include <vector>

#include <absl/synchronization/mutex.h>
#include <glog/logging.h>

#include "worker/engine/engine.h"

namespace lockstep {

// An engine whose steps are played by the test. Requests get the ids 0, 1, 2 and so on.
class FakeEngine final : public Engine {
 public:
  explicit FakeEngine(RequestLimits limits, RequestCaps caps = {256 << 20, 256 << 20})
      : limits_(limits), caps_(caps) {}

  absl::StatusOr<RequestId> Submit(Request request, Listener listener) override {
    const absl::MutexLock lock(&mutex_);
    if (!refusal_.ok()) return refusal_;
    entries_.push_back({std::move(request), std::move(listener)});
    return entries_.size() - 1;
  }

  // As with the real one, updates may follow until the test ends the request.
  void Cancel(RequestId id) override {
    const absl::MutexLock lock(&mutex_);
    entries_[id].cancelled = true;
  }

  RequestLimits limits() const override { return limits_; }
  const std::vector<RankInfo>& ranks() const override { return ranks_; }
  EngineLoad load() const override {
    return {.num_running = 1,
            .num_waiting = 2,
            .num_kv_pages = 30,
            .num_kv_pages_committed = 20,
            .num_kv_pages_used = 4,
            .num_kv_pages_cached = 7,
            .num_swap_pages_used = 8,
            .num_steps = 5,
            .num_preemptions = 6,
            .num_swaps = 3,
            .num_prompt_tokens = 90,
            .num_cached_tokens = 64,
            .num_generated_tokens = 12};
  }
  std::string quantization() const override { return "fp8 by row"; }
  std::string kv_cache_dtype() const override { return "int8"; }
  KvCapacity kv_capacity() const override { return {30, 960, 1.5}; }
  RequestCaps caps() const override { return caps_; }
  std::vector<MeasuredMemory> memory() const override {
    return {{100, 200, 50, 70}, {101, 201, 51}};
  }

  void RefuseWith(absl::Status refusal) {
    const absl::MutexLock lock(&mutex_);
    refusal_ = std::move(refusal);
  }

  int num_submitted() {
    const absl::MutexLock lock(&mutex_);
    return entries_.size();
  }

  // Waits until the request has been submitted, as the next two do.
  Request request(RequestId id) { return Await(id).request; }

  void Emit(RequestId id, RequestUpdate update) {
    update.id = id;
    Listener& listener = Await(id).listener;
    const bool is_last = update.finish.has_value();
    listener(std::move(update));
    if (is_last) listener = nullptr;
  }

  bool IsCancelled(RequestId id, absl::Duration patience = kPatience) {
    const Entry& entry = Await(id);
    const absl::MutexLock lock(&mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&entry.cancelled), patience);
  }

 private:
  static constexpr absl::Duration kPatience = absl::Seconds(60);

  struct Entry {
    Request request;
    Listener listener;
    bool cancelled = false;
  };

  Entry& Await(RequestId id) {
    const auto submitted = [&] { return id < entries_.size(); };
    const absl::MutexLock lock(&mutex_);
    CHECK(mutex_.AwaitWithTimeout(absl::Condition(&submitted), kPatience)) << "no request " << id;
    return entries_[id];
  }

  const RequestLimits limits_;
  const RequestCaps caps_;
  const std::vector<RankInfo> ranks_ = {
      {0, "a", 10, "cpu", {900, 110, 210, 80, 40, 300, 20}},
      {1, "b", 11, "GPU-7", {0, 101, 201, 0, 0, int64_t{5} << 32}}};
  absl::Mutex mutex_;
  std::deque<Entry> entries_;
  absl::Status refusal_;
};

}  // namespace lockstep
