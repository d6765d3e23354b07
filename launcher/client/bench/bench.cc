#include "launcher/client/bench/bench.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>

#include <glog/logging.h>

#include "launcher/client/bench/report.h"
#include "launcher/client/bench/target.h"
#include "launcher/client/bench/workload.h"
#include "worker/base/console.h"
#include "worker/base/status.h"

namespace lockstep {
namespace bench {
namespace {

constexpr int kWarmUpTokens = 4;
constexpr int kMaxConcurrency = 65536;
constexpr int kMaxTokens = 1 << 24;
constexpr double kMinRate = 1e-3;
constexpr double kMaxRate = 1e6;
constexpr int kDefaultRequestsPerStream = 4;
constexpr double kDefaultSecondsAtARate = 10;

struct Load {
  int requests;
  int concurrency;
  int output_tokens;
  std::optional<double> request_rate;
};

absl::Status CheckOptions(const BenchOptions& options) {
  if (options.concurrency > kMaxConcurrency) {
    return InvalidArgument("--concurrency is ", *options.concurrency, "; the most is ",
                           kMaxConcurrency);
  }
  if (options.prompt_tokens > kMaxTokens) {
    return InvalidArgument("--prompt-tokens is ", options.prompt_tokens, "; the most is ",
                           kMaxTokens);
  }
  if (options.shared_prefix_tokens > options.prompt_tokens) {
    return InvalidArgument("--shared-prefix-tokens ", options.shared_prefix_tokens,
                           " are more than the whole prompt; raise --prompt-tokens from ",
                           options.prompt_tokens);
  }
  const double rate = options.request_rate.value_or(kMinRate);
  if (std::isnan(rate) || rate < kMinRate || rate > kMaxRate) {
    return InvalidArgument("--request-rate is ", rate, "; give ", kMinRate, " to ", kMaxRate,
                           " requests a second, or only --concurrency");
  }
  return absl::OkStatus();
}

Load LoadOf(const BenchOptions& options) {
  const std::optional<double>& rate = options.request_rate;
  const int concurrency = options.concurrency.value_or(rate ? kMaxConcurrency : 1);
  const int requests =
      options.requests.value_or(rate ? static_cast<int>(std::ceil(*rate * kDefaultSecondsAtARate))
                                     : kDefaultRequestsPerStream * concurrency);
  return {requests, std::min(concurrency, requests), options.output_tokens, rate};
}

absl::StatusOr<Report> Measure(Target& target, Workload workload, const Load& load,
                               int timeout_seconds) {
  std::deque<StreamTiming> streams;  // The target points into it.
  int num_open = 0;
  int most_open = 0;
  double due = NowSeconds();
  double silent_since = due;
  const auto has_room = [&] {
    return std::ssize(streams) < load.requests && num_open < load.concurrency;
  };

  while (num_open > 0 || has_room()) {
    while (has_room() && due <= NowSeconds()) {
      const std::vector<int32_t> prompt = workload.NextPrompt();
      if (num_open == 0) silent_since = NowSeconds();
      // An arrival that had to wait for room is timed from when it was due, or a server that falls
      // behind would look no worse for it.
      streams.push_back({.sent = load.request_rate ? due : NowSeconds()});
      target.Send(prompt, load.output_tokens, streams.back());
      most_open = std::max(most_open, ++num_open);
      if (load.request_rate) due += workload.NextGapSeconds(*load.request_rate);
    }

    double until = num_open > 0 ? silent_since + timeout_seconds : due;
    if (has_room()) until = std::min(until, due);
    ASSIGN_OR_RETURN(const Target::News news, target.Wait(absl::Seconds(until - NowSeconds())));
    num_open -= news.num_ended;
    if (news.was_heard || news.num_ended > 0) silent_since = NowSeconds();
    if (num_open > 0 && NowSeconds() >= silent_since + timeout_seconds) {
      return absl::DeadlineExceededError(absl::StrCat("the server has sent nothing for ",
                                                      timeout_seconds,
                                                      " s; see its log, or raise --timeout"));
    }
  }
  if (std::ranges::any_of(streams, [](const StreamTiming& s) { return s.pieces.empty(); })) {
    return absl::InternalError("the server ended a stream without a token");
  }
  Report report = Summarize(streams);
  report.concurrency = most_open;
  report.request_rate = load.request_rate;
  return report;
}

absl::Status Run(const ServerAccess& access, const BenchOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  const Load load = LoadOf(options);
  ASSIGN_OR_RETURN(const std::unique_ptr<Target> target,
                   options.url ? ConnectByHttp(access, options, load.concurrency)
                               : ConnectByGrpc(access, options));

  const uint64_t seed = options.seed ? *options.seed : std::random_device()();
  const auto measure = [&](Workload::Part part, const Load& part_load) {
    const Workload workload(seed, part, options.prompt_tokens, options.shared_prefix_tokens);
    return Measure(*target, workload, part_load, options.timeout_seconds);
  };
  if (!options.skips_warm_up) {
    const Load one = {.requests = 1,
                      .concurrency = 1,
                      .output_tokens = std::min(load.output_tokens, kWarmUpTokens)};
    RETURN_IF_ERROR(measure(Workload::Part::kWarmUp, one).status());
  }
  ASSIGN_OR_RETURN(const Report report, measure(Workload::Part::kTimed, load));

  const int64_t asked = int64_t{load.requests} * load.output_tokens;
  LOG_IF(WARNING, report.completion_tokens < asked)
      << "the server gave " << report.completion_tokens << " of the " << asked
      << " tokens asked for; its context may be too short, or it may not know \"ignore_eos\"";
  return Print(options.json ? ReportJson(report) : ReportTable(report));
}

}  // namespace
}  // namespace bench

absl::Status Bench(const ServerAccess& access, const BenchOptions& options) {
  return bench::Run(access, options);
}

}  // namespace lockstep
