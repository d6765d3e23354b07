#include "launcher/batch/dispatcher.h"

#include <algorithm>

#include <absl/strings/match.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep::batch {
namespace {

constexpr absl::Duration kMoment = absl::Milliseconds(100);
constexpr int64_t kMaxBytesInFlight = int64_t{256} << 20;

enum class Verdict : uint8_t {
  kFinal,
  kCrowded,   // With fewer others, it may fit.
  kUnserved,  // The job is ending or starting, or the network has failed.
};

Verdict Judge(const Exchange& exchange) {
  switch (exchange.response.status) {
    case 0:
    case 401:
    case 408:
    case 503:
      return Verdict::kUnserved;
    case 429: {
      const std::string& error = exchange.response.body;
      // Only a shortcut: alone, it would be refused too, but the engine would have to empty first.
      if (absl::StrContains(error, "--memory-limit")) return Verdict::kFinal;
      if (exchange.window > 1) return Verdict::kCrowded;
      // The server may still be letting go of what the others held.
      return absl::StrContains(error, " later") ? Verdict::kUnserved : Verdict::kFinal;
    }
    default:
      return Verdict::kFinal;
  }
}

}  // namespace

absl::StatusOr<std::vector<Exchange>> Dispatcher::Step(absl::Time now) {
  if (now >= paused_until_) RETURN_IF_ERROR(Fill());
  std::vector<Exchange> answered;
  if (done()) return answered;

  for (Exchange& exchange : poster_.Wait(kMoment)) {
    const int crowd = std::min(exchange.window, num_in_flight_--);
    bytes_in_flight_ -= std::ssize(exchange.request.body);
    const Verdict verdict = Judge(exchange);
    if (verdict == Verdict::kFinal) {
      failing_since_ = absl::InfiniteFuture();
      if (to_retry_.empty()) window_ = std::min(window_ + 1, max_window_);
      answered.push_back(std::move(exchange));
      continue;
    }

    window_ = std::clamp(crowd * 3 / 4, 1, window_);
    if (verdict == Verdict::kUnserved) {
      paused_until_ = now + kMoment;
      failing_since_ = std::min(failing_since_, now);
    }
    if (now - failing_since_ >= kPatience && num_in_flight_ == 0 && answered.empty()) {
      return absl::UnavailableError(absl::StrCat("the job has taken no request for ",
                                                 absl::FormatDuration(kPatience), ": ",
                                                 Quoted(exchange.response.body)));
    }
    to_retry_.push_back(std::move(exchange.request));
  }
  return answered;
}

absl::Status Dispatcher::Fill() {
  while (num_in_flight_ < window_ && bytes_in_flight_ < kMaxBytesInFlight) {
    std::optional<Request> request;
    if (!to_retry_.empty()) {
      request = std::move(to_retry_.front());
      to_retry_.pop_front();
    } else if (!exhausted_) {
      ASSIGN_OR_RETURN(request, source_());
      exhausted_ = !request;
    }
    if (!request) break;
    ++num_in_flight_;
    bytes_in_flight_ += std::ssize(request->body);
    poster_.Post({.request = *std::move(request), .window = window_});
  }
  return absl::OkStatus();
}

}  // namespace lockstep::batch
