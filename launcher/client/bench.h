// Measures a server as its clients see it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "launcher/client/server_access.h"

namespace lockstep {

struct BenchOptions {
  int prompt_tokens = 512;
  int output_tokens = 128;
  int concurrency = 1;
  std::optional<int> requests;  // By default 4 times the concurrency.
  bool json = false;
};

// One stream: when things happened, in seconds on one clock, and what its usage reported.
struct StreamTiming {
  double sent = 0;
  std::vector<double> pieces;
  int prompt_tokens = 0;
  int completion_tokens = 0;
  int cached_tokens = 0;
};

struct Spread {
  double median;
  double p99;  // At the slow end: 99% of the samples are this good or better.
};

struct BenchReport {
  int requests = 0;
  int concurrency = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // Of those. Prompts are random, so any at all is a coincidence.
  int64_t completion_tokens = 0;
  double seconds = 0;  // From the first request to the last token.

  // Of single streams. Answers of one token have no decode, which leaves the last two unset.
  std::optional<Spread> time_to_first_token_ms;
  std::optional<Spread> prefill_tokens_per_second;  // The prompt, over the time to first token.
  std::optional<Spread> decode_tokens_per_second;   // The later tokens, over the rest of the time.
  std::optional<Spread> inter_token_latency_ms;

  double output_tokens_per_second() const { return completion_tokens / seconds; }
  double total_tokens_per_second() const { return (prompt_tokens + completion_tokens) / seconds; }
};

// `streams` are in the order sent, and each has a piece.
BenchReport Summarize(std::span<const StreamTiming> streams, int concurrency);

// Sends greedy requests of random token ids, after one that warms the server up, and prints the
// report.
absl::Status Bench(const ServerAccess& access, const BenchOptions& options);

}  // namespace lockstep
