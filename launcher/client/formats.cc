#include "launcher/client/formats.h"

#include <unistd.h>

#include <algorithm>

#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

std::string Mebibytes(int64_t bytes) { return absl::StrFormat("%.1f MiB", bytes / 1048576.0); }

Json ToJson(const std::optional<Spread>& spread) {
  if (!spread) return nullptr;
  return {{"median", spread->median}, {"p99", spread->p99}};
}

}  // namespace

absl::StatusOr<std::string> ReadGrpcEndpoint(const std::string& path) {
  ASSIGN_OR_RETURN(const Json endpoint, ReadJsonObject(path));
  const auto address = endpoint.find("grpc");
  if (address == endpoint.end() || !address->is_string()) {
    return InvalidArgument(path, " has no \"grpc\" address; name the --endpoint-file of `serve`");
  }
  return address->get<std::string>();
}

std::string AnswerJson(const v1::GenerateResponse& answer) {
  Json logprobs = Json::array();
  for (const v1::ScoredToken& token : answer.logprobs()) logprobs.push_back(token.logprob());
  const bool stopped = answer.finish_reason() == v1::FINISH_REASON_STOP;
  return ToJsonLine({{"text", answer.text()},
                     {"prompt_token_ids", answer.prompt_token_ids()},
                     {"token_ids", answer.token_ids()},
                     {"logprobs", logprobs},
                     {"finish_reason", stopped ? "stop" : "length"}}) +
         '\n';
}

std::string StatusJson(const v1::GetStatusResponse& status) {
  Json ranks = Json::array();
  for (const v1::RankStatus& rank : status.ranks()) {
    ranks.push_back({{"rank", rank.rank()},
                     {"host", rank.host()},
                     {"pid", rank.pid()},
                     {"device", rank.device()},
                     {"weights_bytes", rank.weights_bytes()},
                     {"workspace_bytes", rank.workspace_bytes()},
                     {"kv_ceiling_bytes", rank.kv_ceiling_bytes()}});
  }
  return ToJsonLine({{"model", status.model()},
                     {"max_model_len", status.max_model_len()},
                     {"vocab_size", status.vocab_size()},
                     {"supports_chat", status.supports_chat()},
                     {"num_requests_running", status.num_requests_running()},
                     {"num_requests_waiting", status.num_requests_waiting()},
                     {"num_kv_pages", status.num_kv_pages()},
                     {"num_kv_pages_used", status.num_kv_pages_used()},
                     {"num_steps", status.num_steps()},
                     {"num_preemptions", status.num_preemptions()},
                     {"ranks", ranks}}) +
         '\n';
}

std::string StatusTable(const v1::GetStatusResponse& status) {
  std::string table = absl::StrFormat(
      "model     %s\n"
      "context   %d tokens\n"
      "requests  %d running, %d waiting\n"
      "KV cache  %d of %d pages in use\n"
      "so far    %d steps, %d preemptions\n\n",
      status.model(), status.max_model_len(), status.num_requests_running(),
      status.num_requests_waiting(), status.num_kv_pages_used(), status.num_kv_pages(),
      status.num_steps(), status.num_preemptions());

  int host_width = 4;
  int device_width = 6;
  for (const v1::RankStatus& rank : status.ranks()) {
    host_width = std::max<int>(host_width, rank.host().size());
    device_width = std::max<int>(device_width, rank.device().size());
  }
  const auto add_row = [&](const std::vector<std::string>& cells) {
    absl::StrAppendFormat(&table, "%4s  %-*s  %7s  %-*s  %12s  %12s  %12s\n", cells[0], host_width,
                          cells[1], cells[2], device_width, cells[3], cells[4], cells[5], cells[6]);
  };
  add_row({"rank", "host", "pid", "device", "weights", "workspace", "KV ceiling"});
  for (const v1::RankStatus& rank : status.ranks()) {
    add_row({absl::StrCat(rank.rank()), rank.host(), absl::StrCat(rank.pid()), rank.device(),
             Mebibytes(rank.weights_bytes()), Mebibytes(rank.workspace_bytes()),
             Mebibytes(rank.kv_ceiling_bytes())});
  }
  return table;
}

std::string BenchJson(const BenchReport& report) {
  return ToJsonLine({{"requests", report.requests},
                     {"concurrency", report.concurrency},
                     {"prompt_tokens", report.prompt_tokens},
                     {"completion_tokens", report.completion_tokens},
                     {"seconds", report.seconds},
                     {"output_tokens_per_second", report.output_tokens_per_second()},
                     {"total_tokens_per_second", report.total_tokens_per_second()},
                     {"time_to_first_token_ms", ToJson(report.time_to_first_token_ms)},
                     {"inter_token_latency_ms", ToJson(report.inter_token_latency_ms)},
                     {"prefill_tokens_per_second", ToJson(report.prefill_tokens_per_second)},
                     {"decode_tokens_per_second", ToJson(report.decode_tokens_per_second)}}) +
         '\n';
}

std::string BenchTable(const BenchReport& report) {
  std::string table = absl::StrFormat(
      "%d requests, %d at a time: %d prompt tokens and %d output tokens in %.2f s\n"
      "throughput: %.1f output tokens/s, %.1f tokens/s with the prompts\n\n"
      "%-26s %10s %12s\n",
      report.requests, report.concurrency, report.prompt_tokens, report.completion_tokens,
      report.seconds, report.output_tokens_per_second(), report.total_tokens_per_second(),
      "per stream", "median", "slowest 1%");
  const auto add_row = [&](const char* name, const std::optional<Spread>& spread) {
    if (!spread) return;
    absl::StrAppendFormat(&table, "%-26s %10.1f %12.1f\n", name, spread->median, spread->p99);
  };
  add_row("time to first token (ms)", report.time_to_first_token_ms);
  add_row("time between tokens (ms)", report.inter_token_latency_ms);
  add_row("prefill (tokens/s)", report.prefill_tokens_per_second);
  add_row("decode (tokens/s)", report.decode_tokens_per_second);
  return table;
}

absl::Status Print(absl::string_view text) {
  return WriteAll(STDOUT_FILENO, text) ? absl::OkStatus() : FileError("write to", "stdout");
}

}  // namespace lockstep
