// gRPC's completion-queue server, reduced to what we use: a call brings one message and gets any
// number back, all as bytes. On the wire, a unary call is just a stream of one.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace lockstep {

// A call is ended once this much waits for its client to read the message before.
inline constexpr size_t kMaxUnsentBytes = size_t{1} << 20;

// The transport owns a call until it is over, so keep a weak pointer. Only the transport's thread
// may lock and use it. Nothing here blocks, and nothing has any effect on a call that has ended.
class RpcCall {
 public:
  virtual ~RpcCall() = default;

  virtual void Send(std::string message) = 0;

  // These end the call, once what was sent before has gone out.
  virtual void Finish(std::string last_message) = 0;
  virtual void Fail(const absl::Status& error) = 0;

  // `callback` runs if the call ends any other way: its client cancelled, vanished, passed its
  // deadline or stopped reading.
  virtual void OnAbandoned(std::function<void()> callback) = 0;

  virtual bool ended() const = 0;
};

struct RpcMethod {
  std::string name;
  std::function<void(const std::shared_ptr<RpcCall>& call, std::string request)> handler;
};

// Reflection describes it from the .proto of that name that is linked in.
struct RpcService {
  std::string full_name;
  std::vector<RpcMethod> methods;
};

// One thread does all the input and output, and runs the handlers and the posted tasks, which
// must therefore be quick. It sleeps when there is nothing to do.
class RpcTransport {
 public:
  // Port 0 takes any that is free. Calls wait until Start.
  static absl::StatusOr<std::unique_ptr<RpcTransport>> Listen(const std::string& host, int port,
                                                              size_t max_request_bytes,
                                                              std::vector<RpcService> services);

  // After Start, Close must come first.
  virtual ~RpcTransport() = default;

  virtual void Start() = 0;

  // Gives calls a second to end, cancels the rest and joins the thread. Later tasks never run.
  virtual void Close() = 0;

  virtual int port() const = 0;

  // Any thread may post. Tasks run in order, and those posted close together share a wake-up.
  virtual void Post(std::function<void()> task) = 0;

  // The task waits for the next Post to wake the thread.
  virtual void PostQuietly(std::function<void()> task) = 0;
};

}  // namespace lockstep
