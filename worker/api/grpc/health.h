#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/api/grpc/transport.h"
#include "worker/api/service.h"

namespace lockstep {

// grpc.health.v1.Health, which needs no key. For the event loop's thread.
class HealthService {
 public:
  explicit HealthService(const Service& service) : service_(service) {}

  RpcService Describe();

  // Tells the watchers, if the service's availability has changed.
  void Update();

  void EndWatches();

 private:
  void Answer(bool watches, const std::shared_ptr<Call>& call, std::string bytes);

  const Service& service_;
  bool is_serving_ = false;
  std::vector<std::weak_ptr<Call>> watchers_;
};

}  // namespace lockstep
