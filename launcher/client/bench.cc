#include "launcher/client/bench.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>

#include <absl/random/random.h>

#include "launcher/client/client.h"
#include "launcher/client/formats.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr int kWarmUpTokens = 4;
constexpr int kMaxConcurrency = 65536;

double NowSeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Interpolates between neighbouring samples, as NumPy does.
template <typename Better>
std::optional<Spread> SpreadOf(std::vector<double> samples, Better better) {
  if (samples.empty()) return std::nullopt;
  std::ranges::sort(samples, better);
  const auto quantile = [&](double share) {
    const double position = share * (samples.size() - 1);
    const size_t below = position;
    return std::lerp(samples[below], samples[std::min(below + 1, samples.size() - 1)],
                     position - below);
  };
  return Spread{.median = quantile(0.5), .p99 = quantile(0.99)};
}

absl::StatusOr<BenchReport> Measure(Client& client, int vocab_size, const BenchOptions& options) {
  absl::BitGen random;  // New prompts in every run, so that no cache has seen them.
  std::vector<StreamTiming> streams;

  const auto make_request = [&](int) {
    v1::GenerateRequest request;
    for (int i = 0; i < options.prompt_tokens; ++i) {
      request.add_prompt_token_ids(absl::Uniform(random, 0, vocab_size));
    }
    v1::SamplingParams& sampling = *request.mutable_sampling();
    sampling.set_max_tokens(options.output_tokens);
    sampling.set_temperature(0);
    sampling.set_ignore_eos(true);
    streams.push_back({.sent = NowSeconds()});
    return request;
  };
  const auto on_piece = [&](int index, const v1::GenerateResponse& piece) {
    StreamTiming& stream = streams[index];
    if (!piece.token_ids().empty()) stream.pieces.push_back(NowSeconds());
    stream.prompt_tokens = piece.usage().prompt_tokens();
    stream.cached_tokens = piece.usage().prompt_tokens_details().cached_tokens();
    stream.completion_tokens = piece.usage().completion_tokens();
    return absl::OkStatus();
  };

  const int count = options.requests.value_or(4 * options.concurrency);
  RETURN_IF_ERROR(client.StreamMany(count, options.concurrency, make_request, on_piece));
  if (std::ranges::any_of(streams, [](const StreamTiming& s) { return s.pieces.empty(); })) {
    return absl::InternalError("the server ended a stream without a token");
  }
  return Summarize(streams, std::min(options.concurrency, count));
}

}  // namespace

BenchReport Summarize(std::span<const StreamTiming> streams, int concurrency) {
  BenchReport report{.requests = static_cast<int>(streams.size()), .concurrency = concurrency};
  std::vector<double> first_token_ms, prefill_rates, decode_rates, gaps_ms;
  for (const StreamTiming& stream : streams) {
    report.prompt_tokens += stream.prompt_tokens;
    report.cached_tokens += stream.cached_tokens;
    report.completion_tokens += stream.completion_tokens;
    report.seconds = std::max(report.seconds, stream.pieces.back() - streams.front().sent);

    const double prefill_seconds = stream.pieces.front() - stream.sent;
    first_token_ms.push_back(1e3 * prefill_seconds);
    prefill_rates.push_back(stream.prompt_tokens / prefill_seconds);
    if (const double seconds = stream.pieces.back() - stream.pieces.front(); seconds > 0) {
      decode_rates.push_back((stream.completion_tokens - 1) / seconds);
    }
    for (size_t i = 1; i < stream.pieces.size(); ++i) {
      gaps_ms.push_back(1e3 * (stream.pieces[i] - stream.pieces[i - 1]));
    }
  }
  report.time_to_first_token_ms = SpreadOf(std::move(first_token_ms), std::less());
  report.prefill_tokens_per_second = SpreadOf(std::move(prefill_rates), std::greater());
  report.decode_tokens_per_second = SpreadOf(std::move(decode_rates), std::greater());
  report.inter_token_latency_ms = SpreadOf(std::move(gaps_ms), std::less());
  return report;
}

absl::Status Bench(const ServerAccess& access, const BenchOptions& options) {
  if (options.concurrency > kMaxConcurrency) {
    return InvalidArgument("--concurrency is ", options.concurrency, "; the most is ",
                           kMaxConcurrency);
  }
  ASSIGN_OR_RETURN(const auto client, Client::Create(access));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse server, client->GetStatus());
  if (options.prompt_tokens > server.max_model_len() - options.output_tokens) {
    return InvalidArgument("--prompt-tokens ", options.prompt_tokens, " and --output-tokens ",
                           options.output_tokens, " are more than the server's context of ",
                           server.max_model_len(), " tokens; lower one of them");
  }

  const BenchOptions warm_up{.prompt_tokens = options.prompt_tokens,
                             .output_tokens = std::min(options.output_tokens, kWarmUpTokens),
                             .requests = 1};
  RETURN_IF_ERROR(Measure(*client, server.vocab_size(), warm_up).status());
  ASSIGN_OR_RETURN(const BenchReport report, Measure(*client, server.vocab_size(), options));
  return Print(options.json ? BenchJson(report) : BenchTable(report));
}

}  // namespace lockstep
