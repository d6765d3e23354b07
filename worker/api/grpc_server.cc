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
#include "worker/api/grpc/messages.h"
#include "worker/api/grpc/transport.h"
#include "worker/api/work_pool.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using CallPtr = std::shared_ptr<Call>;

constexpr char kServiceName[] = "lockstep.v1.GenerateService";

// More than one, so that short prompts get past a long one.
constexpr int kNumPoolThreads = 4;

template <typename Message>
absl::StatusOr<Message> Parse(std::string bytes, Charge& charge) {
  // `bytes` go once parsed, and their share then covers the strings that are copied out.
  RETURN_IF_ERROR(charge.Resize(std::ssize(bytes) + ParsedBytes(*Message::descriptor(), bytes)));
  const google::protobuf::LogSilencer silencer;
  Message message;
  if (!message.ParseFromString(std::exchange(bytes, {}))) {
    return InvalidArgument("the request is not a valid ", message.GetTypeName(),
                           "; its strings must be UTF-8");
  }
  return message;
}

absl::Cord Serialize(const google::protobuf::Message& message) {
  return absl::Cord(message.SerializeAsString());
}

absl::Cord HealthMessage(HealthCheckResponse::ServingStatus status) {
  HealthCheckResponse response;
  response.set_status(status);
  return Serialize(response);
}

// Answers one call of Generate or GenerateStream from the engine's updates.
class Reply {
 public:
  Reply(Generation generation, bool streams, const v1::SamplingParams& sampling)
      : generation_(std::move(generation)),
        streams_(streams),
        each_token_matters_(streams || !sampling.stop().empty()),
        response_(generation_.request.prompt, sampling.has_logprobs()) {}

  bool each_token_matters() const { return each_token_matters_; }

  int64_t MaxLogprobsBytes(const RequestLimits& limits) const {
    return response_.MaxLogprobsBytes(generation_.request, limits, streams_);
  }

  Request TakeRequest() { return std::move(generation_.request); }

  void Deliver(const RequestUpdate& update, Call& call, Engine& engine) {
    Charge& charge = *call.charge();
    charge.ForceResize(charge.size() + std::ssize(update.output) * Generation::kBytesPerToken);
    for (const ScoredToken& token : update.prompt) response_.AddPromptLogprob(token);
    for (const Chunk& chunk : generation_.transcriber.Push(update)) {
      response_.Add(chunk);
      if (chunk.ending) {
        if (!update.finish) engine.Cancel(update.id);
        return call.Finish(response_.Take(update.id));
      }
      if (streams_) call.Send(response_.Take(update.id));
    }
    call.SetDraftBytes(response_.bytes());
    if (update.finish == FinishReason::kError) call.Fail(update.error);
  }

 private:
  Generation generation_;
  const bool streams_;
  const bool each_token_matters_;
  ResponseBuilder response_;
};

class Server final : public GrpcServer {
 public:
  absl::Status Start(const std::string& host, int port, Patience patience) {
    const auto on_pool = [this](auto work) {
      return std::bind_front(&Server::RunOnPool, this, Work(work));
    };
    std::vector<RpcService> services = {
        {kServiceName,
         {{"Generate", on_pool(std::bind_front(&Server::Generate, this, /*streams=*/false))},
          {"GenerateStream", on_pool(std::bind_front(&Server::Generate, this, /*streams=*/true))},
          {"Tokenize", on_pool(std::bind_front(&Server::Tokenize, this))},
          {"Detokenize", on_pool(std::bind_front(&Server::Detokenize, this))},
          {"GetStatus", std::bind_front(&Server::GetStatus, this), /*is_probe=*/true}}},
        {"grpc.health.v1.Health",
         {{"Check", std::bind_front(&Server::Health, this, /*watches=*/false), /*is_probe=*/true},
          {"Watch", std::bind_front(&Server::Health, this, /*watches=*/true)}}}};
    ASSIGN_OR_RETURN(transport_, RpcTransport::Listen({.host = host, .grpc_port = port}, patience,
                                                      std::move(services)));
    transport_->Start();
    return absl::OkStatus();
  }

  ~Server() override {
    if (transport_ == nullptr) return;
    transport_->Post([this] {
      Enter(Phase::kDraining);
      for (const std::weak_ptr<Call>& watcher : watchers_) {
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
      transport_->SetCaps(engine.caps());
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
  using Work = std::function<absl::StatusOr<Sequel>(std::string request, Charge& charge)>;

  // These answers are as large as their requests make them, so they stay on the same charge.
  static absl::StatusOr<Sequel> Answer(const google::protobuf::Message& response, Charge& charge) {
    const auto size = static_cast<int64_t>(response.ByteSizeLong());
    RETURN_IF_ERROR(charge.Resize(charge.size() + size));
    return [size, bytes = Serialize(response)](const CallPtr& call) mutable {
      call->charge()->ForceResize(size);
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
    pool_.Submit([this, work, weak = std::weak_ptr(call), charge = call->charge(),
                  request = std::move(request)]() mutable {
      if (weak.expired()) return;
      absl::StatusOr<Sequel> sequel = work(std::move(request), *charge);
      if (!sequel.ok()) charge->ForceResize(0);
      transport_->Post([weak, charge, sequel = std::move(sequel)] {
        const CallPtr call = weak.lock();
        if (call == nullptr || call->ended()) return;
        if (!sequel.ok()) return call->Fail(sequel.status());
        (*sequel)(call);
      });
    });
  }

  absl::StatusOr<Sequel> Generate(bool streams, std::string bytes, Charge& charge) {
    ASSIGN_OR_RETURN(auto request, Parse<v1::GenerateRequest>(std::move(bytes), charge));
    ASSIGN_OR_RETURN(Prompt prompt, TakePrompt(request));
    ASSIGN_OR_RETURN(Generation generation,
                     PrepareGeneration(*model_, engine_->limits(), std::move(prompt),
                                       ReadOptions(request.sampling()), charge.CheckOnTop()));
    const auto echo_bytes =
        static_cast<int64_t>(generation.request.prompt.size() * sizeof(TokenId));
    RETURN_IF_ERROR(charge.Resize(generation.held_bytes + echo_bytes));
    auto reply = std::make_shared<Reply>(std::move(generation), streams, request.sampling());
    return Sequel(std::bind_front(&Server::AwaitTurn, this, std::move(reply)));
  }

  void AwaitTurn(const std::shared_ptr<Reply>& reply, const CallPtr& call) {
    if (const absl::Status status = Availability(); !status.ok()) return call->Fail(status);
    call->AwaitTurn(reply->MaxLogprobsBytes(engine_->limits()),
                    [this, reply, weak = std::weak_ptr(call)](const absl::Status& status) {
                      const CallPtr call = weak.lock();
                      if (!status.ok()) return call->Fail(status);
                      Submit(reply, call);
                    });
  }

  // The call owns the reply, which so goes as soon as the call ends. The listener shares the
  // charge, since the engine may hold the prompt for a step longer.
  void Submit(const std::shared_ptr<Reply>& reply, const CallPtr& call) {
    const auto listener = [this, weak_reply = std::weak_ptr(reply), weak_call = std::weak_ptr(call),
                           charge = call->charge(),
                           each_token_matters = reply->each_token_matters()](RequestUpdate update) {
      const bool urgent = each_token_matters || update.finish;
      const int64_t bytes = UpdateBytes(update);
      auto task = [this, weak_reply, weak_call, update = std::move(update)] {
        const std::shared_ptr<Reply> reply = weak_reply.lock();
        const CallPtr call = weak_call.lock();
        if (reply && call && !call->ended()) reply->Deliver(update, *call, *engine_);
      };
      transport_->PostOutput(std::move(task), bytes, urgent);
    };
    const absl::StatusOr<RequestId> id = engine_->Submit(reply->TakeRequest(), listener);
    if (!id.ok()) return call->Fail(id.status());
    call->OnAbandoned([this, id = *id, reply] { engine_->Cancel(id); });
  }

  absl::StatusOr<Sequel> Tokenize(std::string bytes, Charge& charge) const {
    ASSIGN_OR_RETURN(auto request, Parse<v1::TokenizeRequest>(std::move(bytes), charge));
    ASSIGN_OR_RETURN(Prompt prompt, TakePrompt(request));
    const MemoryCheck check = charge.CheckOnTop();
    ASSIGN_OR_RETURN(const std::vector<TokenId> ids,
                     EncodePrompt(*model_, std::move(prompt), /*max_tokens=*/std::nullopt, check));
    RETURN_IF_ERROR(check(2 * ids.size() * sizeof(TokenId)));
    v1::TokenizeResponse response;
    response.mutable_token_ids()->Assign(ids.begin(), ids.end());
    response.set_max_model_len(engine_->limits().max_model_len);
    return Answer(response, charge);
  }

  absl::StatusOr<Sequel> Detokenize(std::string bytes, Charge& charge) const {
    ASSIGN_OR_RETURN(const auto request, Parse<v1::DetokenizeRequest>(std::move(bytes), charge));
    const std::span ids(request.token_ids().data(), request.token_ids_size());
    v1::DetokenizeResponse response;
    ASSIGN_OR_RETURN(*response.mutable_text(),
                     DecodeTokens(*model_, engine_->limits(), ids, request.skip_special_tokens(),
                                  charge.CheckOnTop()));
    return Answer(response, charge);
  }

  void GetStatus(const CallPtr& call, const std::string& /*request*/) const {
    if (engine_ == nullptr) return call->Fail(Availability());
    v1::GetStatusResponse status = DescribeServer(*model_, *engine_);
    status.set_num_requests_waiting(status.num_requests_waiting() +
                                    transport_->output().num_waiting());
    call->Finish(Serialize(status));
  }

  void Health(bool watches, const CallPtr& call, std::string bytes) {
    const auto request = Parse<HealthCheckRequest>(std::move(bytes), *call->charge());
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
    if (phase == Phase::kDraining) transport_->output().DismissLine(Availability());
    if (health() == before) return;
    for (const std::weak_ptr<Call>& watcher : watchers_) {
      if (const CallPtr call = watcher.lock()) call->Send(HealthMessage(health()));
    }
  }

  Phase phase_ = Phase::kLoading;
  std::vector<std::weak_ptr<Call>> watchers_;
  // Set once, before the pool gets any work.
  const ServedModel* model_ = nullptr;
  Engine* engine_ = nullptr;

  std::unique_ptr<RpcTransport> transport_;
  WorkPool pool_{kNumPoolThreads};  // Its jobs post, so it goes before the transport.
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Listen(const std::string& host, int port,
                                                               Patience patience) {
  auto server = std::make_unique<Server>();
  RETURN_IF_ERROR(server->Start(host, port, patience));
  return server;
}

}  // namespace lockstep
