// A call to Generate visits three threads:
//
//   a pool thread       parses, renders the chat template and tokenizes;
//   the engine's thread posts each update to the transport, and nothing more;
//   the transport's     submits, cancels, detokenizes and writes. It owns all state here.
#include "worker/api/grpc_server.h"

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <google/protobuf/stubs/logging.h>

#include "grpc/health/v1/health.pb.h"
#include "worker/api/grpc_messages.h"
#include "worker/api/rpc_transport.h"
#include "worker/api/work_pool.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using CallPtr = std::shared_ptr<RpcCall>;

constexpr char kServiceName[] = "lockstep.v1.GenerateService";

// More than one, so that short prompts get past a long one.
constexpr int kNumPoolThreads = 4;
constexpr size_t kMaxPoolBytes = size_t{256} << 20;
// Charged to the pool with each request, so that tiny ones are bounded too.
constexpr size_t kCallOverheadBytes = size_t{16} << 10;

template <typename Message>
absl::StatusOr<Message> Parse(const std::string& bytes) {
  const google::protobuf::LogSilencer silencer;
  Message message;
  if (message.ParseFromString(bytes)) return message;
  return InvalidArgument("the request is not a valid ", message.GetTypeName(),
                         "; its strings must be UTF-8");
}

std::string HealthMessage(HealthCheckResponse::ServingStatus status) {
  HealthCheckResponse response;
  response.set_status(status);
  return response.SerializeAsString();
}

// Answers one call of Generate or GenerateStream from the engine's updates.
class Reply {
 public:
  Reply(Generation generation, bool streams, bool with_logprobs)
      : generation_(std::move(generation)), streams_(streams), with_logprobs_(with_logprobs) {
    const std::vector<TokenId>& prompt = generation_.request.prompt;
    unsent_.mutable_prompt_token_ids()->Assign(prompt.begin(), prompt.end());
  }

  Request TakeRequest() { return std::move(generation_.request); }

  void Deliver(const RequestUpdate& update, RpcCall& call, Engine& engine) {
    for (const ScoredToken& token : update.prompt) {
      WriteScoredToken(token, *unsent_.add_prompt_logprobs());
    }
    for (const Chunk& chunk : generation_.transcriber.Push(update)) {
      AppendChunk(chunk, with_logprobs_, unsent_);
      if (chunk.ending) {
        if (!update.finish) engine.Cancel(update.id);
        return call.Finish(TakeMessage(update.id));
      }
      if (streams_) call.Send(TakeMessage(update.id));
    }
    if (update.finish == FinishReason::kError) call.Fail(update.error);
  }

 private:
  std::string TakeMessage(RequestId id) {
    unsent_.set_request_id(absl::StrCat(id));
    return std::exchange(unsent_, {}).SerializeAsString();
  }

  Generation generation_;
  const bool streams_;
  const bool with_logprobs_;
  v1::GenerateResponse unsent_;
};

class Server final : public GrpcServer {
 public:
  absl::Status Start(const std::string& host, int port) {
    const auto on_pool = [this](auto work) {
      return std::bind_front(&Server::RunOnPool, this, Work(work));
    };
    std::vector<RpcService> services = {
        {kServiceName,
         {{"Generate", on_pool(std::bind_front(&Server::Generate, this, /*streams=*/false))},
          {"GenerateStream", on_pool(std::bind_front(&Server::Generate, this, /*streams=*/true))},
          {"Tokenize", on_pool(std::bind_front(&Server::Tokenize, this))},
          {"Detokenize", on_pool(std::bind_front(&Server::Detokenize, this))},
          {"GetStatus", std::bind_front(&Server::GetStatus, this)}}},
        {"grpc.health.v1.Health",
         {{"Check", std::bind_front(&Server::Health, this, /*watches=*/false)},
          {"Watch", std::bind_front(&Server::Health, this, /*watches=*/true)}}}};
    ASSIGN_OR_RETURN(transport_,
                     RpcTransport::Listen(host, port, kMaxRequestBytes, std::move(services)));
    transport_->Start();
    return absl::OkStatus();
  }

  ~Server() override {
    if (transport_ == nullptr) return;
    transport_->Post([this] {
      Enter(Phase::kDraining);
      for (const std::weak_ptr<RpcCall>& watcher : watchers_) {
        if (const CallPtr call = watcher.lock()) call->Fail(Availability());
      }
    });
    transport_->Close();
  }

  int port() const override { return transport_->port(); }

  void Serve(const ServedModel& model, Engine& engine) override {
    transport_->Post([this, &model, &engine] {
      model_ = &model;
      engine_ = &engine;
      if (phase_ == Phase::kLoading) Enter(Phase::kServing);
    });
  }

  void Drain() override {
    transport_->Post([this] { Enter(Phase::kDraining); });
  }

 private:
  enum class Phase : uint8_t { kLoading, kServing, kDraining };

  // Work runs on the pool, and returns what is left to do on the transport's thread.
  using Sequel = std::function<void(const CallPtr& call)>;
  using Work = std::function<absl::StatusOr<Sequel>(const std::string& request)>;

  static Sequel Answer(const google::protobuf::Message& response) {
    return [bytes = response.SerializeAsString()](const CallPtr& call) mutable {
      call->Finish(std::move(bytes));
    };
  }

  absl::Status Availability() const {
    if (phase_ == Phase::kServing) return absl::OkStatus();
    return absl::UnavailableError(phase_ == Phase::kLoading
                                      ? "the model is still loading; retry once health is SERVING"
                                      : "the server is shutting down; retry on another");
  }

  void RunOnPool(const Work& work, const CallPtr& call, std::string request) {
    if (const absl::Status status = Availability(); !status.ok()) return call->Fail(status);
    const size_t bytes = request.size() + kCallOverheadBytes;
    auto job = [this, work, weak = std::weak_ptr(call), request = std::move(request)] {
      if (weak.expired()) return;
      transport_->Post([weak, sequel = work(request)] {
        const CallPtr call = weak.lock();
        if (call == nullptr || call->ended()) return;
        if (!sequel.ok()) return call->Fail(sequel.status());
        (*sequel)(call);
      });
    };
    if (const absl::Status status = pool_.Submit(bytes, std::move(job)); !status.ok()) {
      call->Fail(status);
    }
  }

  absl::StatusOr<Sequel> Generate(bool streams, const std::string& bytes) {
    ASSIGN_OR_RETURN(const auto request, Parse<v1::GenerateRequest>(bytes));
    ASSIGN_OR_RETURN(Prompt prompt, ReadPrompt(request));
    const v1::SamplingParams& sampling = request.sampling();
    ASSIGN_OR_RETURN(
        Generation generation,
        PrepareGeneration(*model_, engine_->limits(), std::move(prompt), ReadOptions(sampling)));
    auto reply = std::make_shared<Reply>(std::move(generation), streams, sampling.has_logprobs());
    const bool each_token_matters = streams || !sampling.stop().empty();
    return Sequel(std::bind_front(&Server::Submit, this, std::move(reply), each_token_matters));
  }

  void Submit(const std::shared_ptr<Reply>& reply, bool each_token_matters, const CallPtr& call) {
    if (const absl::Status status = Availability(); !status.ok()) return call->Fail(status);
    const auto listener = [=, this, weak = std::weak_ptr(call)](RequestUpdate update) {
      const bool urgent = each_token_matters || update.finish || !update.prompt.empty();
      auto task = [this, reply, weak, update = std::move(update)] {
        const CallPtr call = weak.lock();
        if (call != nullptr && !call->ended()) reply->Deliver(update, *call, *engine_);
      };
      if (urgent) {
        transport_->Post(std::move(task));
      } else {
        transport_->PostQuietly(std::move(task));
      }
    };
    const absl::StatusOr<RequestId> id = engine_->Submit(reply->TakeRequest(), listener);
    if (!id.ok()) return call->Fail(id.status());
    call->OnAbandoned([this, id = *id] { engine_->Cancel(id); });
  }

  absl::StatusOr<Sequel> Tokenize(const std::string& bytes) const {
    ASSIGN_OR_RETURN(const auto request, Parse<v1::TokenizeRequest>(bytes));
    ASSIGN_OR_RETURN(Prompt prompt, ReadPrompt(request));
    ASSIGN_OR_RETURN(const std::vector<TokenId> ids,
                     EncodePrompt(*model_, std::move(prompt), /*max_tokens=*/std::nullopt));
    v1::TokenizeResponse response;
    response.mutable_token_ids()->Assign(ids.begin(), ids.end());
    response.set_max_model_len(engine_->limits().max_model_len);
    return Answer(response);
  }

  absl::StatusOr<Sequel> Detokenize(const std::string& bytes) const {
    ASSIGN_OR_RETURN(const auto request, Parse<v1::DetokenizeRequest>(bytes));
    const std::span ids(request.token_ids().data(), request.token_ids_size());
    v1::DetokenizeResponse response;
    ASSIGN_OR_RETURN(*response.mutable_text(),
                     DecodeTokens(*model_, engine_->limits(), ids, request.skip_special_tokens()));
    return Answer(response);
  }

  void GetStatus(const CallPtr& call, const std::string& /*request*/) const {
    if (engine_ == nullptr) return call->Fail(Availability());
    call->Finish(DescribeServer(*model_, *engine_).SerializeAsString());
  }

  void Health(bool watches, const CallPtr& call, const std::string& bytes) {
    const absl::StatusOr<HealthCheckRequest> request = Parse<HealthCheckRequest>(bytes);
    if (!request.ok()) return call->Fail(request.status());
    if (!request->service().empty() && request->service() != kServiceName) {
      if (watches) return call->Send(HealthMessage(HealthCheckResponse::SERVICE_UNKNOWN));
      return call->Fail(absl::NotFoundError(absl::StrCat("the only service is ", kServiceName)));
    }
    if (!watches) return call->Finish(HealthMessage(health()));
    call->Send(HealthMessage(health()));
    std::erase_if(watchers_, [](const auto& watcher) { return watcher.expired(); });
    watchers_.push_back(call);
  }

  HealthCheckResponse::ServingStatus health() const {
    return phase_ == Phase::kServing ? HealthCheckResponse::SERVING
                                     : HealthCheckResponse::NOT_SERVING;
  }

  void Enter(Phase phase) {
    const HealthCheckResponse::ServingStatus before = health();
    phase_ = phase;
    if (health() == before) return;
    for (const std::weak_ptr<RpcCall>& watcher : watchers_) {
      if (const CallPtr call = watcher.lock()) call->Send(HealthMessage(health()));
    }
  }

  Phase phase_ = Phase::kLoading;
  std::vector<std::weak_ptr<RpcCall>> watchers_;
  // Set once, before the pool gets any work.
  const ServedModel* model_ = nullptr;
  Engine* engine_ = nullptr;

  std::unique_ptr<RpcTransport> transport_;
  WorkPool pool_{kNumPoolThreads,
                 kMaxPoolBytes};  // Its jobs post, so it goes before the transport.
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Listen(const std::string& host, int port) {
  auto server = std::make_unique<Server>();
  RETURN_IF_ERROR(server->Start(host, port));
  return server;
}

}  // namespace lockstep
