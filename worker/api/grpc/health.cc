#include "worker/api/grpc/health.h"

#include <functional>
#include <utility>

#include <absl/strings/str_cat.h>

#include "grpc/health/v1/health.pb.h"
#include "worker/api/grpc/generate.h"
#include "worker/api/grpc/serialization.h"

namespace lockstep {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

absl::Cord Response(HealthCheckResponse::ServingStatus status) {
  HealthCheckResponse response;
  response.set_status(status);
  return Serialize(response);
}

absl::Cord Response(bool is_serving) {
  return Response(is_serving ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING);
}

}  // namespace

RpcService HealthService::Describe() {
  return {"grpc.health.v1.Health",
          {{.name = "Check",
            .handler = std::bind_front(&HealthService::Answer, this, /*watches=*/false),
            .is_probe = true,
            .needs_key = false},
           {.name = "Watch",
            .handler = std::bind_front(&HealthService::Answer, this, /*watches=*/true),
            .needs_key = false}}};
}

void HealthService::Answer(bool watches, const std::shared_ptr<Call>& call, std::string bytes) {
  HealthCheckRequest request;
  if (const absl::Status status = Parse(std::move(bytes), request, *call->charge()); !status.ok()) {
    return call->Fail(status);
  }
  if (!request.service().empty() && request.service() != kGenerateServiceName) {
    if (watches) return call->Send(Response(HealthCheckResponse::SERVICE_UNKNOWN));
    return call->Fail(
        absl::NotFoundError(absl::StrCat("the only service is ", kGenerateServiceName)));
  }
  if (!watches) return call->Finish(Response(is_serving_));
  call->Send(Response(is_serving_));
  std::erase_if(watchers_, [](const auto& watcher) { return watcher.expired(); });
  watchers_.push_back(call);
}

void HealthService::Update() {
  if (is_serving_ == service_.Availability().ok()) return;
  is_serving_ = !is_serving_;
  for (const std::weak_ptr<Call>& watcher : watchers_) {
    if (const auto call = watcher.lock()) call->Send(Response(is_serving_));
  }
}

void HealthService::EndWatches() {
  for (const std::weak_ptr<Call>& watcher : watchers_) {
    if (const auto call = watcher.lock()) call->Fail(service_.Availability());
  }
}

}  // namespace lockstep
