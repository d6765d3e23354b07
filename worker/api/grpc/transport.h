// gRPC's completion-queue server, reduced to what we use: a call brings one message and gets any
// number back, all as bytes. On the wire, a unary call is just a stream of one.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/api/call.h"
#include "worker/api/event_loop.h"
#include "worker/api/options.h"
#include "worker/api/patience.h"

namespace lockstep {

struct RpcMethod {
  std::string name;
  std::function<void(const std::shared_ptr<Call>& call, std::string request)> handler;
  // Small and answered at once, so it neither waits behind others nor is refused for their sake.
  bool is_probe = false;
  bool needs_key = true;
};

// Reflection describes it from the .proto of that name that is linked in.
struct RpcService {
  std::string full_name;
  std::vector<RpcMethod> methods;
};

// Its thread is also the EventLoop: gRPC takes one write at a time from a call, so a stream would
// fall behind if each completion had to cross to another thread.
class RpcTransport : public EventLoop {
 public:
  // Calls wait until Start.
  static absl::StatusOr<std::unique_ptr<RpcTransport>> Listen(const ListenOptions& options,
                                                              Patience patience,
                                                              std::vector<RpcService> services);

  // After Start, Close must come first.
  virtual ~RpcTransport() = default;

  virtual void Start() = 0;

  // Gives calls a second to end, cancels the rest and joins the thread. Later tasks never run.
  virtual void Close() = 0;

  virtual int port() const = 0;
};

}  // namespace lockstep
