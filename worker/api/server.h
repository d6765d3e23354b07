#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "worker/api/options.h"
#include "worker/api/patience.h"
#include "worker/api/served_model.h"
#include "worker/engine/engine.h"

namespace lockstep {

// gRPC and HTTP over one Service, on threads of their own.
class ApiServer {
 public:
  // Binds now, so that a taken port is found before the model loads. Until Serve, the server is not
  // healthy, and calls are refused as unavailable.
  static absl::StatusOr<std::unique_ptr<ApiServer>> Listen(const ListenOptions& options,
                                                           const RequestPolicy& policy = {},
                                                           Patience patience = {});

  // Gives finished calls a moment to send what they have, then closes. The engine must have ended
  // every request by now.
  virtual ~ApiServer() = default;

  virtual int grpc_port() const = 0;
  virtual int http_port() const = 0;

  // Both must outlive the server.
  virtual void Serve(const ServedModel& model, Engine& engine) = 0;

  // The server turns unhealthy and refuses new requests; those under way go on.
  virtual void Drain() = 0;

  // Ends every call with `reason` and closes, without the engine, which may be stuck. Nothing may
  // follow but the end of the process.
  virtual void Abort(const absl::Status& reason) = 0;
};

}  // namespace lockstep
