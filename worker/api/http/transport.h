// HTTP/1.1, reduced to what we use: a call brings one body, and gets one back or a stream of
// server-sent events. One thread of its own moves the bytes of all connections.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/api/event_loop.h"
#include "worker/api/http/route.h"
#include "worker/api/options.h"
#include "worker/api/patience.h"

namespace lockstep {

// Above what the engine queues and runs. Fewer, if the system allows too few open files or the
// QueueBudget could not hold them.
inline constexpr int kMaxHttpConnections = 8192;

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
