#include "worker/api/grpc/transport.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <optional>
#include <thread>
#include <utility>

#include <glog/logging.h>
#include <grpcpp/alarm.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>

#include "worker/api/api_keys.h"
#include "worker/api/grpc/call.h"
#include "worker/api/grpc/upload_gate.h"
#include "worker/api/listen_address.h"
#include "worker/api/task_queue.h"
#include "worker/api/tls.h"
#include "worker/base/clock.h"
#include "worker/base/grpc_logs.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

using Credentials = std::shared_ptr<grpc::ServerCredentials>;

// A step posts a task for each of its requests. The first wakes our thread, which takes the
// engine's core if there is no other; so it hands that back for this long, to be woken once more
// for the whole batch and not once for each request.
constexpr std::chrono::microseconds kGatherTime(100);
// Half of the ten seconds that we promise to accept, since pings do not arrive evenly.
constexpr int kMinKeepaliveMs = 5000;

constexpr RequestCaps kCapsWhileLoading = {.queued_bytes = 8 << 20, .unsent_bytes = 4 << 20};
// gRPC sets up a call for all the headers that it finds in a socket before we can refuse any. This
// is above what the engine queues and runs, so that a client still hears of a full queue.
constexpr int kMaxCallsPerConnection = 8192;

// Registers methods as generated code does, but leaves their messages as bytes: gRPC would parse
// them on our one thread, and answer a bad one with INTERNAL. They are declared as streams both
// ways, or it would read every request before telling us of the call.
class RawService final : public grpc::Service {
 public:
  explicit RawService(RpcService service) : methods_(std::move(service.methods)) {
    for (int index = 0; index < num_methods(); ++index) {
      const std::string& path =
          paths_.emplace_back(absl::StrCat("/", service.full_name, "/", methods_[index].name));
      AddMethod(new grpc::internal::RpcServiceMethod(
          path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(index);
    }
  }

  int num_methods() const { return methods_.size(); }
  const RpcMethod& method(int index) const { return methods_[index]; }

  void Request(int index, GrpcCall& call, grpc::ServerCompletionQueue* queue, void* tag) {
    RequestAsyncBidiStreaming(index, &call.context, &call.stream, queue, queue, tag);
  }

 private:
  std::vector<RpcMethod> methods_;
  std::list<std::string> paths_;  // gRPC keeps pointers to them.
};

class Transport final : public RpcTransport {
 public:
  Transport(const std::string& address, const Credentials& credentials,
            const ListenOptions& options, Patience patience, std::vector<RpcService> services)
      : keys_(options.api_keys),
        max_request_bytes_(options.max_request_bytes),
        uploads_(queue_budget_, max_request_bytes_, patience),
        probe_uploads_(queue_budget_, max_request_bytes_, patience),
        output_(0, patience) {
    SetCaps(kCapsWhileLoading);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, credentials, &port_);
    builder.SetMaxReceiveMessageSize(std::min<int64_t>(max_request_bytes_, INT32_MAX));
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinKeepaliveMs);
    builder.SetResourceQuota(quota_);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // It opens windows to megabytes.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, GrpcCall::kWindowBytes);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
    for (RpcService& service : services) {
      builder.RegisterService(&services_.emplace_back(std::move(service)));
    }
    completion_queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
  }

  ~Transport() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
    completion_queue_->Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (completion_queue_->Next(&tag, &ok)) CHECK_EQ(tag, &alarm_);
  }

  bool listening() const { return server_ != nullptr; }
  int port() const override { return port_; }

  void Start() override {
    thread_ = std::thread([this] { Run(); });
  }

  void Close() override {
    server_->Shutdown(std::chrono::system_clock::now() + absl::ToChronoMilliseconds(kCloseGrace));
    Post([this] {
      closing_ = true;
      if (sweep_set_) sweep_alarm_.Cancel();
    });
    thread_.join();
  }

  void SetCaps(const RequestCaps& caps) override {
    queue_budget_->set_cap_bytes(caps.queued_bytes);
    output_.set_cap_bytes(caps.unsent_bytes - 2 * TaskQueue::kMaxOutputBytes);
    // Near this, gRPC frees its connections' read buffers. Past it, it ends calls at random: a last
    // resort, but it buffers a whole message before it looks at the size, even one of gigabytes.
    quota_.Resize(caps.queued_bytes + max_request_bytes_);
  }

  const std::shared_ptr<QueueBudget>& queue_budget() const override { return queue_budget_; }
  OutputBudget& output() override { return output_; }

  void Post(std::function<void()> task) override {
    if (tasks_.Push(std::move(task))) Wake();
  }

  void PostOutput(std::function<void()> task, int64_t bytes, bool urgent) override {
    if (tasks_.PushOutput(std::move(task), bytes, urgent)) Wake();
  }

  void Defer(std::function<void()> task) override { deferred_.push_back(std::move(task)); }

 private:
  // Any later time would go through gRPC's timer thread.
  void Wake() { alarm_.Set(completion_queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &alarm_); }

  void Run() {
    pthread_setname_np(pthread_self(), "api-grpc");
    for (RawService& service : services_) {
      for (int index = 0; index < service.num_methods(); ++index) AwaitCall(service, index);
    }
    while (!closing_ || !completions_.empty()) {
      void* tag = nullptr;
      bool ok = false;
      CHECK(completion_queue_->Next(&tag, &ok));
      if (tag == &alarm_) {
        CatchUpOnWrites();
        RunTasks();
      } else {
        completions_.Take(tag)(ok);
      }
      Settle();
    }
  }

  // A backlog must be its client's doing, so what can be written goes before more output.
  void CatchUpOnWrites() {
    void* tag = nullptr;
    bool ok = false;
    for (int64_t left = output_.num_backlog_messages(); left > 0; --left) {
      if (completion_queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) !=
          grpc::CompletionQueue::GOT_EVENT)
        return;
      completions_.Take(tag)(ok);
      Settle();
    }
  }

  void RunTasks() {
    const int num_calls = output_.num_outboxes() - num_awaited_calls_;
    if (num_calls > 1 && tasks_.has_output()) std::this_thread::sleep_for(kGatherTime);
    for (std::function<void()>& task : tasks_.Take()) std::exchange(task, nullptr)();
  }

  void Settle() {
    uploads_.Admit();
    probe_uploads_.Admit();
    do {
      for (const std::function<void()>& task : std::exchange(deferred_, {})) task();
      output_.Settle();
    } while (!deferred_.empty());
    const bool awaits_clients =
        output_.is_writing() || !uploads_.empty() || !probe_uploads_.empty();
    if (!awaits_clients || closing_ || std::exchange(sweep_set_, true)) return;
    sweep_alarm_.Set(completion_queue_.get(),
                     std::chrono::system_clock::now() + absl::ToChronoMilliseconds(kSweepInterval),
                     completions_.Expect([this](bool) { Sweep(); }));
  }

  void Sweep() {
    sweep_set_ = false;
    const absl::Time now = SteadyNow();
    uploads_.Sweep(now);
    probe_uploads_.Sweep(now);
    const int64_t before = std::exchange(num_shortages_, queue_budget_->num_shortages());
    output_.Sweep(now, /*queue_is_short=*/num_shortages_ > before);
  }

  void AwaitCall(RawService& service, int index) {
    const RpcMethod& method = service.method(index);
    const auto call = std::make_shared<GrpcCall>(
        method, completions_, method.is_probe ? probe_uploads_ : uploads_, output_);
    void* done = completions_.Expect([call](bool) { call->Done(); });
    call->context.AsyncNotifyWhenDone(done);

    ++num_awaited_calls_;
    void* arrived = completions_.Expect([this, &service, index, call, done](bool ok) {
      --num_awaited_calls_;
      if (!ok) {
        completions_.Take(done);  // The server has shut down, and gRPC forgets this one.
        return;
      }
      AwaitCall(service, index);
      call->Arrive(keys_, queue_budget_);
    });
    service.Request(index, *call, completion_queue_.get(), arrived);
  }

  grpc::ResourceQuota quota_;
  std::list<RawService> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> completion_queue_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
  std::thread thread_;

  // Only `thread_` uses these.
  const ApiKeys keys_;
  const int64_t max_request_bytes_;
  const std::shared_ptr<QueueBudget> queue_budget_ = std::make_shared<QueueBudget>(0);
  UploadGate uploads_;
  UploadGate probe_uploads_;
  OutputBudget output_;
  grpc::Alarm sweep_alarm_;
  bool sweep_set_ = false;
  Completions completions_;
  int64_t num_shortages_ = 0;  // At the last sweep.
  int num_awaited_calls_ = 0;  // Each has an outbox already.
  std::vector<std::function<void()>> deferred_;
  bool closing_ = false;

  grpc::Alarm alarm_;
  TaskQueue tasks_;
};

absl::StatusOr<Credentials> CredentialsFor(const ListenOptions& options) {
  ASSIGN_OR_RETURN(const std::optional<TlsIdentity> identity, LoadTlsIdentity(options));
  if (!identity) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({identity->key_pem, identity->chain_pem});
  return grpc::SslServerCredentials(tls);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcTransport>> RpcTransport::Listen(
    const ListenOptions& options, Patience patience, std::vector<RpcService> services) {
  SilenceGrpc();
  ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(options));

  // gRPC does not say why it cannot bind, and is content with just one of a name's addresses.
  const ListenAddress address(options.host, options.grpc_port, "--grpc-port");
  RETURN_IF_ERROR(address.CheckFree());
  auto transport = std::make_unique<Transport>(address.ToString(), credentials, options, patience,
                                               std::move(services));
  if (!transport->listening()) {
    RETURN_IF_ERROR(address.CheckFree());  // Someone may have been quicker.
    return absl::UnavailableError(absl::StrCat("cannot listen on ", address.ToString()));
  }
  return transport;
}

}  // namespace lockstep
