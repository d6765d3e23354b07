#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "launcher/batch/poster.h"
#include "launcher/batch/request.h"

namespace lockstep::batch {

// Keeps a server full of requests, and sends again those that fail through no fault of their own.
//
// How many the server has memory for shows only when it refuses one. So, as in TCP, a window closes
// by a quarter at a refusal and opens by one at an answer. A request that is refused again and
// again closes it until it goes alone, which shows whether it can ever fit.
class Dispatcher {
 public:
  // Gives nothing after the last request.
  using Source = std::function<absl::StatusOr<std::optional<Request>>()>;

  // Longer than a job takes to end or to start again once it has failed.
  static constexpr absl::Duration kPatience = absl::Minutes(2);

  // `poster` must outlive it.
  Dispatcher(Poster& poster, Source source, int max_window)
      : poster_(poster), source_(std::move(source)), max_window_(max_window), window_(max_window) {}

  // Sends what there is room for, waits a moment, and returns the exchanges whose response is
  // final. An error if the server has been out of reach for kPatience.
  absl::StatusOr<std::vector<Exchange>> Step(absl::Time now);

  bool done() const { return exhausted_ && num_in_flight_ == 0 && to_retry_.empty(); }

 private:
  absl::Status Fill();

  Poster& poster_;
  const Source source_;
  const int max_window_;

  int window_;
  int num_in_flight_ = 0;
  int64_t bytes_in_flight_ = 0;
  std::deque<Request> to_retry_;
  bool exhausted_ = false;
  absl::Time paused_until_ = absl::InfinitePast();
  absl::Time failing_since_ = absl::InfiniteFuture();
};

}  // namespace lockstep::batch
