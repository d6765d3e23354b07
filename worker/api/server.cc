#include "worker/api/server.h"

#include <utility>

#include <glog/logging.h>

#include "worker/api/grpc/generate.h"
#include "worker/api/grpc/health.h"
#include "worker/api/grpc/transport.h"
#include "worker/api/http/transport.h"
#include "worker/api/routes/openai.h"
#include "worker/api/routes/routes.h"
#include "worker/api/service.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

class Server final : public ApiServer {
 public:
  explicit Server(const RequestPolicy& policy) : service_(policy) {}

  absl::Status Start(const ListenOptions& options, Patience patience) {
    ASSIGN_OR_RETURN(grpc_, RpcTransport::Listen(options, patience,
                                                 {GenerateService(service_), health_.Describe()}));
    ASSIGN_OR_RETURN(http_, ListenForHttp(options, patience));
    service_.Attach(*grpc_);
    service_.OnChange([this] { health_.Update(); });
    grpc_->Start();
    http_->Start();
    return absl::OkStatus();
  }

  ~Server() override {
    if (http_ == nullptr) return;
    Drain();
    Close();
  }

  int grpc_port() const override { return grpc_->port(); }
  int http_port() const override { return http_->port(); }

  void Serve(const ServedModel& model, Engine& engine) override {
    grpc_->Post([this, &model, &engine] { service_.Serve(model, engine); });
  }

  void Drain() override {
    grpc_->Post([this] { service_.Drain(); });
  }

  void Abort(const absl::Status& reason) override {
    grpc_->Post([this, reason] { service_.Abort(reason); });
    Close();
  }

 private:
  void Close() {
    grpc_->Post([this] { health_.EndWatches(); });
    http_->Close();
    grpc_->Close();
  }

  absl::StatusOr<std::unique_ptr<HttpTransport>> ListenForHttp(ListenOptions options,
                                                               Patience patience) {
    auto http = HttpTransport::Listen(options, patience, *grpc_, HttpRoutes(service_), OpenAiError);
    if (!absl::IsUnavailable(http.status()) || !std::exchange(options.http_port_may_move, false))
      return http;
    LOG(WARNING) << "port " << options.http_port
                 << " is in use, so HTTP takes another; --port chooses one";
    options.http_port = 0;
    return ListenForHttp(options, patience);
  }

  std::unique_ptr<RpcTransport> grpc_;  // And the event loop, which the others post to.
  std::unique_ptr<HttpTransport> http_;
  Service service_;
  HealthService health_{service_};
};

}  // namespace

absl::StatusOr<std::unique_ptr<ApiServer>> ApiServer::Listen(const ListenOptions& options,
                                                             const RequestPolicy& policy,
                                                             Patience patience) {
  auto server = std::make_unique<Server>(policy);
  RETURN_IF_ERROR(server->Start(options, patience));
  return server;
}

}  // namespace lockstep
