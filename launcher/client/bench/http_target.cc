#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "launcher/client/bench/completion_stream.h"
#include "launcher/client/bench/target.h"
#include "launcher/http/transfers.h"
#include "worker/base/json.h"
#include "worker/base/status.h"

namespace lockstep::bench {
namespace {

constexpr int kHttpOk = 200;

// What comes before /v1, which the user may have included, with or without the route.
absl::StatusOr<std::string> BaseUrl(const std::string& url) {
  if (absl::StrContains(url, '@')) {
    return InvalidArgument("--url must hold no user or password; give a key with --api-key");
  }
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  const bool is_http =
      absl::StartsWithIgnoreCase(url, "http://") || absl::StartsWithIgnoreCase(url, "https://");
  if (!is_http || url.find_first_of("?#") != std::string::npos ||
      curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
    return InvalidArgument("--url \"", absl::CHexEscape(url),
                           "\" is not a server's URL, such as http://127.0.0.1:8000");
  }
  absl::string_view base = absl::StripSuffix(url, "/");
  if (!absl::ConsumeSuffix(&base, "/v1/completions")) absl::ConsumeSuffix(&base, "/v1");
  return std::string(base);
}

class HttpTarget final : public Target {
 public:
  HttpTarget(ServerAccess server, int max_connections)
      : server_(std::move(server)), transfers_(server_.api_key, max_connections) {}

  ~HttpTarget() override {
    for (const auto& [curl, call] : calls_) transfers_.Remove(curl);
  }

  absl::Status ChooseModel(const BenchOptions& options) {
    std::optional<std::string> model = options.model;
    if (!model) {
      const Call& call = Start("/v1/models");
      curl_easy_setopt(call.curl, CURLOPT_TIMEOUT, long{std::min(options.timeout_seconds, 30)});
      std::vector<Transfers::Ended> ended;
      while (ended.empty()) ended = transfers_.Wait(absl::InfiniteDuration());
      ASSIGN_OR_RETURN(const std::string list, Finish(ended.front()));
      model = FirstModel(list);
    }
    if (!model)
      return InvalidArgument(server_.address, "/v1/models lists no model; name one with --model");
    model_json_ = ToJsonLine(*model);
    return absl::OkStatus();
  }

  void Send(std::span<const int32_t> prompt, int output_tokens, StreamTiming& timing) override {
    Call& call = Start("/v1/completions");
    call.stream.emplace(output_tokens, timing);
    call.request = absl::StrCat(
        R"({"model":)", model_json_, R"(,"prompt":[)", absl::StrJoin(prompt, ","),
        R"(],"max_tokens":)", output_tokens, R"(,"temperature":0,"ignore_eos":true,"stream":true,)",
        R"("stream_options":{"include_usage":true,"continuous_usage_stats":true}})");
    curl_easy_setopt(call.curl, CURLOPT_POSTFIELDS, call.request.c_str());
  }

  absl::StatusOr<News> Wait(absl::Duration timeout) override {
    was_heard_ = false;
    const std::vector<Transfers::Ended> ended = transfers_.Wait(timeout);
    for (const Transfers::Ended& one : ended) RETURN_IF_ERROR(Finish(one).status());
    return News{.was_heard = was_heard_, .num_ended = static_cast<int>(ended.size())};
  }

 private:
  struct Call {
    HttpTarget* target;
    CURL* curl;
    const char* route;
    std::string request;
    std::optional<CompletionStream> stream;
    std::string body;    // Of any answer but a stream.
    absl::Status fault;  // Why OnBody gave up.
  };

  Call& Start(const char* route) {
    CURL* curl = transfers_.Add(server_.address + route);
    Call& call = calls_.emplace(curl, Call{this, curl, route}).first->second;
    if (!server_.ca_file.empty()) {
      curl_easy_setopt(curl, CURLOPT_CAINFO, server_.ca_file.c_str());
      curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
    }
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &call);
    return call;
  }

  static size_t OnBody(char* data, size_t /*one*/, size_t size, Call* call) {
    call->target->was_heard_ = true;
    if (call->stream && HttpStatus(call->curl) == kHttpOk) {
      call->fault = call->stream->Read({data, size}, NowSeconds());
    } else if (call->body.append(data, size).size() > kMaxMessageBytes) {
      call->fault = absl::InternalError(
          absl::StrCat("sent an answer of more than ", kMaxMessageBytes, " bytes"));
    }
    return call->fault.ok() ? size : 0;
  }

  // Returns the body.
  absl::StatusOr<std::string> Finish(const Transfers::Ended& ended) {
    Call call = std::move(calls_.extract(ended.curl).mapped());
    const int status = HttpStatus(ended.curl);
    transfers_.Remove(ended.curl);

    if (status != 0) reached_ = true;
    RETURN_IF_ERROR(Blame(call.fault));
    if (ended.code != CURLE_OK) return TransportError(ended.code);
    if (status != kHttpOk) return Refusal(call, status);
    if (call.stream) RETURN_IF_ERROR(Blame(call.stream->End(NowSeconds())));
    return std::move(call.body);
  }

  absl::Status Blame(const absl::Status& fault) const {
    return {fault.code(), absl::StrCat("the server at ", server_.address, " ", fault.message())};
  }

  absl::Status TransportError(CURLcode code) const {
    const std::string reason = absl::StrCat(" (", curl_easy_strerror(code), "); ");
    if (reached_)
      return Blame(absl::UnavailableError("went away" + reason + "its log may say why"));
    return absl::UnavailableError(
        absl::StrCat("cannot reach a server at ", server_.address, reason,
                     code == CURLE_PEER_FAILED_VERIFICATION
                         ? "give --ssl-ca-certs that vouch for that host"
                         : "check that it runs, and the URL's scheme and port"));
  }

  absl::Status Refusal(const Call& call, int status) const {
    if (status == 401) return KeyRefused(server_);
    const std::string message = ErrorMessage(call.body);
    std::string text = absl::StrCat(server_.address, call.route, " answered ", status,
                                    message.empty() ? "" : ": ", message);
    if (status == 429) absl::StrAppend(&text, "; lower --concurrency or --request-rate");
    if (status == 404 && !call.stream) absl::StrAppend(&text, "; check --url, or give --model");
    return status == 429 || status >= 500 ? absl::UnavailableError(text) : InvalidArgument(text);
  }

  const ServerAccess server_;
  Transfers transfers_;
  std::map<CURL*, Call> calls_;  // libcurl points into these, so they must not move.
  std::string model_json_;
  bool was_heard_ = false;
  bool reached_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> ConnectByHttp(ServerAccess access,
                                                      const BenchOptions& options,
                                                      int max_connections) {
  ASSIGN_OR_RETURN(access.address, BaseUrl(options.url.value()));
  RETURN_IF_ERROR(CheckApiKey(access));
  if (!access.ca_file.empty()) {
    if (!absl::StartsWithIgnoreCase(access.address, "https:")) {
      return InvalidArgument("--ssl-ca-certs asks for TLS, so --url must start with https://");
    }
    RETURN_IF_ERROR(ReadCertificates(access.ca_file).status());
  }
  const int room = MakeRoomForConnections(max_connections);
  if (options.concurrency && room < max_connections) {
    return InvalidArgument("the limit on open files leaves room for ", room,
                           " connections; lower --concurrency, or raise `ulimit -Hn`");
  }
  auto target = std::make_unique<HttpTarget>(std::move(access), max_connections);
  RETURN_IF_ERROR(target->ChooseModel(options));
  return target;
}

}  // namespace lockstep::bench
