// gRPC's completion-queue server, reduced to what we use: a call brings one message and gets any
// number back, all as bytes. On the wire, a unary call is just a stream of one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "worker/api/outbox.h"
#include "worker/api/patience.h"
#include "worker/api/queue_budget.h"
#include "worker/plan/overhead.h"

namespace lockstep {

// The transport owns a call until it is over, so keep a weak pointer. Only the transport's thread
// may lock and use it. Nothing here blocks, and nothing has any effect on a call that has ended.
class RpcCall {
 public:
  virtual ~RpcCall() = default;

  // At first its size is that of the request's bytes. Whoever holds memory for the call shares it.
  virtual const std::shared_ptr<Charge>& charge() const = 0;

  // As in Outbox.
  virtual void AwaitTurn(int64_t logprobs_bytes, Outbox::TurnCallback start) = 0;
  virtual void SetDraftBytes(int64_t bytes) = 0;

  virtual void Send(absl::Cord message) = 0;

  // These end the call, once what was sent before has gone out.
  virtual void Finish(absl::Cord last_message) = 0;
  virtual void Fail(const absl::Status& error) = 0;

  // `callback` runs if the call ends any other way: its client cancelled, vanished, passed its
  // deadline or stopped reading. However it ends, `callback` is then destroyed.
  virtual void OnAbandoned(std::function<void()> callback) = 0;

  virtual bool ended() const = 0;
};

struct RpcMethod {
  std::string name;
  std::function<void(const std::shared_ptr<RpcCall>& call, std::string request)> handler;
  // Small and answered at once, so it neither waits behind others nor is refused for their sake.
  bool is_probe = false;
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
                                                              Patience patience,
                                                              std::vector<RpcService> services);

  // After Start, Close must come first.
  virtual ~RpcTransport() = default;

  virtual void Start() = 0;

  // Gives calls a second to end, cancels the rest and joins the thread. Later tasks never run.
  virtual void Close() = 0;

  virtual int port() const = 0;

  // These two are for the transport's thread. Until it is told, the caps are small ones.
  virtual void SetCaps(const RequestCaps& caps) = 0;
  virtual OutputBudget& output() = 0;

  // Any thread may post. Tasks run in order, and those posted close together share a wake-up.
  virtual void Post(std::function<void()> task) = 0;

  // For a task that holds `bytes` of output. Unless `urgent`, it may wait for a later one to wake
  // the thread. This blocks while the thread, which waits for no client, is far behind.
  virtual void PostOutput(std::function<void()> task, int64_t bytes, bool urgent) = 0;
};

}  // namespace lockstep
