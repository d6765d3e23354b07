// What a route gives the HTTP transport, and what it gets from it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "worker/api/call.h"

namespace lockstep {

// Finish answers 200 with its message as the body. Fail answers in the route's ErrorFormat.
class HttpCall : public Call {
 public:
  // Percent-decoded, without the query. It may hold any bytes.
  virtual const std::string& path() const = 0;

  // The client's X-Request-Id if that is short, printable ASCII; else a random one. The answer
  // carries it under the same name.
  virtual const std::string& request_id() const = 0;

  // Sends the headers of an event stream. From here on messages go out as they are, joined end to
  // end, and Fail sends its body as a last event. A Send that comes first implies it.
  void BeginStream() override = 0;
};

struct HttpError {
  int status;
  std::string json;
};

// `usual_status` is what the error is in plain HTTP: 400, 401, 404, 413, 429, 503 and so on. Any
// thread may call it.
using ErrorFormat = HttpError (*)(const absl::Status& error, int usual_status);

struct HttpRoute {
  std::string method;
  std::string path;  // A final * stands for any rest.
  std::function<void(const std::shared_ptr<HttpCall>& call, std::string body)> handler;
  ErrorFormat error_format = nullptr;  // Null: the transport's.
  absl::string_view content_type = "application/json";
  // Small and answered at once, so it is not refused for the sake of others.
  bool is_probe = false;
  bool needs_key = true;
};

}  // namespace lockstep
