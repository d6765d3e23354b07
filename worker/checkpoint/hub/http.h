#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

namespace lockstep::hub {

// Takes each piece of a 2xx reply's body. An error ends the request and becomes its result.
using BodySink = std::function<absl::Status(int http_status, absl::string_view bytes)>;

struct HttpRequest {
  std::string url;
  std::string bearer_token;
  int64_t first_byte = 0;
  absl::Duration timeout;  // Of silence, not of the whole transfer.
  BodySink sink;           // With one the request is a GET, without one a HEAD.
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // Names are in lower case.
  std::string redirect_url;                    // Absolute; empty unless this is a redirect.

  // Empty if there is none.
  std::string Header(const std::string& name) const;
};

// Keeps connections open between requests. It follows no redirect. For one thread at a time.
class HttpSession {
 public:
  explicit HttpSession(std::string ca_bundle);

  // Unavailable: no connection, or no answer. Aborted: the connection broke.
  absl::StatusOr<HttpResponse> Send(const HttpRequest& request);

 private:
  std::string ca_bundle_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// "scheme://host" with any port that is not the default; empty if `url` is malformed.
std::string Origin(const std::string& url);

// Percent-encodes all but the unreserved characters.
std::string EscapeUrlPart(absl::string_view text);

}  // namespace lockstep::hub
