#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "worker/api/patience.h"
#include "worker/api/served_model.h"
#include "worker/engine/engine.h"

namespace lockstep {

// lockstep.v1.GenerateService with health and reflection, on threads of its own.
class GrpcServer {
 public:
  // Binds now, so that a taken port is found before the model loads; 0 takes any free port. Until
  // Serve, health is NOT_SERVING and calls get UNAVAILABLE.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Listen(const std::string& host, int port,
                                                            Patience patience = {});

  // Gives finished calls a moment to send what they have, then closes. The engine must have ended
  // every request by now.
  virtual ~GrpcServer() = default;

  virtual int port() const = 0;

  // Both must outlive the server.
  virtual void Serve(const ServedModel& model, Engine& engine) = 0;

  // Health turns NOT_SERVING and new requests get UNAVAILABLE; those under way go on.
  virtual void Drain() = 0;
};

}  // namespace lockstep
