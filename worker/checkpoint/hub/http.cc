#include "worker/checkpoint/hub/http.h"

#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <curl/curl.h>
#include <glog/logging.h>

#include "worker/base/pulse.h"

namespace lockstep::hub {
namespace {

// Apart from the request's timeout, which people raise for slow mirrors: behind a firewall that
// drops packets we still want to fail soon. It outlasts one lost DNS query, which costs 5 s.
constexpr long kConnectTimeoutSeconds = 7;

// An error page is read only so that its connection can be used again.
constexpr size_t kMaxIgnoredBytes = 1 << 20;

std::string TakeCurlString(char* text) {
  std::string copy = text != nullptr ? text : "";
  curl_free(text);
  return copy;
}

int ResponseCode(CURL* curl) {
  long code = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
  return static_cast<int>(code);
}

// What libcurl's callbacks share.
struct Transfer {
  CURL* curl;
  const HttpRequest& request;
  absl::Time last_heard = absl::Now();
  size_t ignored_bytes = 0;
  absl::Status sink_status;
};

size_t OnBody(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  if (const int code = ResponseCode(transfer->curl); code / 100 == 2) {
    transfer->sink_status = transfer->request.sink(code, {data, size});
  } else {
    transfer->ignored_bytes += size;
  }
  transfer->last_heard = absl::Now();
  return transfer->sink_status.ok() && transfer->ignored_bytes <= kMaxIgnoredBytes ? size : 0;
}

// Runs about once a second while nothing arrives. Nonzero gives up.
int OnTick(Transfer* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  process_pulse.Beat();  // A transfer has a deadline of its own, and a better message.
  return absl::Now() - transfer->last_heard > transfer->request.timeout;
}

using HeaderList = std::unique_ptr<curl_slist, void (*)(curl_slist*)>;

HeaderList RequestHeaders(const HttpRequest& request) {
  // Sizes, hashes and ranges are those of the file itself.
  std::vector<std::string> lines = {"Accept-Encoding: identity"};
  if (request.first_byte > 0)
    lines.push_back(absl::StrCat("Range: bytes=", request.first_byte, "-"));
  if (!request.bearer_token.empty())
    lines.push_back("Authorization: Bearer " + request.bearer_token);
  curl_slist* list = nullptr;
  for (const std::string& line : lines) list = CHECK_NOTNULL(curl_slist_append(list, line.c_str()));
  return {list, curl_slist_free_all};
}

HttpResponse ReadResponse(CURL* curl) {
  HttpResponse response{.status = ResponseCode(curl)};
  curl_header* header = nullptr;
  while ((header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) != nullptr) {
    response.headers.emplace(absl::AsciiStrToLower(header->name), header->value);
  }
  const char* redirect_url = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect_url);
  if (redirect_url != nullptr) response.redirect_url = redirect_url;
  return response;
}

// Names the origin alone, since the rest of a signed URL is a credential.
absl::Status TransportError(CURLcode code, const HttpRequest& request) {
  const std::string origin = Origin(request.url);
  const std::string cause =
      absl::StrCat("cannot reach ", origin, " (", curl_easy_strerror(code), ")");
  constexpr absl::string_view kCheckNetwork = "; check the network, https_proxy and HF_ENDPOINT";
  switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT:
      return absl::UnavailableError(absl::StrCat(cause, kCheckNetwork));
    case CURLE_ABORTED_BY_CALLBACK:
      return absl::UnavailableError(absl::StrCat("no answer from ", origin, " for ",
                                                 absl::FormatDuration(request.timeout),
                                                 kCheckNetwork));
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return absl::FailedPreconditionError(
          absl::StrCat(cause, "; set SSL_CERT_FILE to the certificates to trust"));
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
      return absl::FailedPreconditionError(absl::StrCat(cause, "; check HF_ENDPOINT"));
    default:
      return absl::AbortedError(absl::StrCat("lost the connection to ", origin, " (",
                                             curl_easy_strerror(code), ")", kCheckNetwork));
  }
}

}  // namespace

std::string HttpResponse::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

HttpSession::HttpSession(std::string ca_bundle)
    : ca_bundle_(std::move(ca_bundle)), curl_(CHECK_NOTNULL(curl_easy_init()), curl_easy_cleanup) {}

absl::StatusOr<HttpResponse> HttpSession::Send(const HttpRequest& request) {
  CURL* curl = curl_.get();
  Transfer transfer{.curl = curl, .request = request};
  const HeaderList headers = RequestHeaders(request);

  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.sink ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
  if (!ca_bundle_.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, ca_bundle_.c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, OnTick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  // Closing a connection calls back too, and by then `transfer` is gone.
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);

  if (!transfer.sink_status.ok()) return transfer.sink_status;
  if (code == CURLE_OK || transfer.ignored_bytes > kMaxIgnoredBytes) return ReadResponse(curl);
  return TransportError(code, request);
}

std::string Origin(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    return absl::AsciiStrToLower(TakeCurlString(text));
  };
  const std::string port = part(CURLUPART_PORT);
  return absl::StrCat(part(CURLUPART_SCHEME), "://", part(CURLUPART_HOST), port.empty() ? "" : ":",
                      port);
}

std::string EscapeUrlPart(absl::string_view text) {
  return TakeCurlString(curl_easy_escape(nullptr, std::string(text).c_str(), 0));
}

}  // namespace lockstep::hub
