// HTTP/1.1, reduced to what we use: a call brings one body, and gets one back or a stream of
// server-sent events. One thread of its own moves the bytes of all connections.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/api/call.h"
#include "worker/api/event_loop.h"
#include "worker/api/options.h"
#include "worker/api/patience.h"

namespace lockstep {

// A request's line and headers together.
inline constexpr int64_t kMaxHttpHeadBytes = 32 << 10;
// Above what the engine queues and runs. Fewer, if the system allows too few open files or the
// QueueBudget could not hold them.
inline constexpr int kMaxHttpConnections = 8192;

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

class HttpTransport {
 public:
  // Connections wait until Start. `loop` runs the handlers; close it after this.
  static absl::StatusOr<std::unique_ptr<HttpTransport>> Listen(
      const ListenOptions& options, Patience patience, EventLoop& loop,
      std::vector<HttpRoute> routes, ErrorFormat error_format,
      int max_connections = kMaxHttpConnections);

  // After Start, Close must come first.
  virtual ~HttpTransport() = default;

  virtual void Start() = 0;

  // Gives calls a second to end, drops the rest and joins the thread.
  virtual void Close() = 0;

  virtual int port() const = 0;
};

}  // namespace lockstep
