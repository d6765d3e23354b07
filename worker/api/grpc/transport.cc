#include "worker/api/grpc/transport.h"

#include <netdb.h>
#include <pthread.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <list>
#include <optional>
#include <thread>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <absl/synchronization/mutex.h>
#include <glog/logging.h>
#include <grpcpp/alarm.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/async_stream.h>

#include "worker/api/upload_gate.h"
#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kCloseGrace(1);
// A step posts a task for each of its requests. The first wakes our thread, which takes the
// engine's core if there is no other; so it hands that back for this long, to be woken once more
// for the whole batch and not once for each request.
constexpr std::chrono::microseconds kGatherTime(100);
// Half of the ten seconds that we promise to accept, since pings do not arrive evenly.
constexpr int kMinKeepaliveMs = 5000;
// A status travels in a header, and clients refuse more than 8 KiB of those.
constexpr size_t kMaxErrorBytes = 2000;
constexpr std::chrono::milliseconds kSweepInterval(250);

constexpr RequestCaps kCapsWhileLoading = {.queued_bytes = 8 << 20, .unsent_bytes = 4 << 20};
// What gRPC and this file hold for a call, as measured in resident memory, apart from its headers.
constexpr int64_t kCallBytes = 16 << 10;
constexpr int64_t kHeaderOverheadBytes = 160;
// What a client may send of a request before we read it. A longer one costs it a round trip.
constexpr int kWindowBytes = 4 << 10;
// gRPC sets up a call for all the headers that it finds in a socket before we can refuse any. This
// is above what the engine queues and runs, so that a client still hears of a full queue.
constexpr int kMaxCallsPerConnection = 8192;
// Output that is posted but not yet run. As much again can be in the tasks that are running.
constexpr int64_t kMaxPostedBytes = 512 << 10;

// The operations under way on a completion queue, each with what to do when it completes.
class Completions {
 public:
  using Callback = std::function<void(bool ok)>;

  void* Expect(Callback callback) {
    ++count_;
    return new Callback(std::move(callback));
  }

  Callback Take(void* tag) {
    --count_;
    return std::move(*std::unique_ptr<Callback>(static_cast<Callback*>(tag)));
  }

  bool empty() const { return count_ == 0; }

 private:
  int count_ = 0;
};

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxErrorBytes))};
}

std::string Flatten(const grpc::ByteBuffer& message) {
  std::vector<grpc::Slice> slices;
  CHECK(message.Dump(&slices).ok());
  std::string bytes;
  bytes.reserve(message.Length());
  for (const grpc::Slice& slice : slices) {
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return bytes;
}

// Long messages are not copied: each slice keeps the cord alive.
grpc::ByteBuffer ToByteBuffer(const absl::Cord& message) {
  constexpr size_t kMaxCopiedBytes = 512;
  if (const auto flat = message.TryFlat(); flat && flat->size() <= kMaxCopiedBytes) {
    const grpc::Slice slice(flat->data(), flat->size());
    return {&slice, 1};
  }
  std::vector<grpc::Slice> slices;
  for (const absl::string_view chunk : message.Chunks()) {
    slices.emplace_back(
        const_cast<char*>(chunk.data()), chunk.size(),
        [](void* owner) { delete static_cast<absl::Cord*>(owner); }, new absl::Cord(message));
  }
  return {slices.data(), slices.size()};
}

// Each operation under way holds a reference to it.
class GrpcCall final : public Call,
                       public std::enable_shared_from_this<GrpcCall>,
                       UploadGate::Upload,
                       Outbox::Call {
 public:
  GrpcCall(const RpcMethod& method, Completions& completions, UploadGate& gate,
           OutputBudget& output)
      : method_(method), completions_(completions), gate_(gate), outbox_(output, *this) {}

  // Only the headers have come so far.
  void Arrive(const std::shared_ptr<QueueBudget>& queue) {
    int64_t base_bytes = kCallBytes;
    for (const auto& [key, value] : context.client_metadata()) {
      base_bytes += kHeaderOverheadBytes + static_cast<int64_t>(key.size() + value.size());
    }
    charge_ = std::make_shared<Charge>(queue, base_bytes);
    if (method_.is_probe) charge_->ForceResize(kWindowBytes);
    if (const absl::Status status = charge_->Resize(kWindowBytes); !status.ok())
      return Fail(status);
    if (ended_) return;
    connection_ = context.peer();
    gate_.Enter(*connection_, *this);
  }

  const std::shared_ptr<Charge>& charge() const override { return charge_; }

  void AwaitTurn(int64_t logprobs_bytes, Outbox::TurnCallback start) override {
    outbox_.AwaitTurn(logprobs_bytes, std::move(start));
  }

  void SetDraftBytes(int64_t bytes) override { outbox_.SetDraftBytes(bytes); }

  void Send(absl::Cord message) override {
    if (ended_) return;
    outbox_.Push(std::move(message));
    WriteNext();
  }

  void Finish(absl::Cord last_message) override {
    if (ended_) return;
    outbox_.Push(std::move(last_message));
    End(absl::OkStatus());
  }

  void Fail(const absl::Status& error) override { End(error); }

  void OnAbandoned(std::function<void()> callback) override { on_abandoned_ = std::move(callback); }

  bool ended() const override { return ended_; }

  // Nothing more can be delivered.
  void Abandon() {
    LeaveGate();
    outbox_.Discard();
    status_.reset();
    ended_ = true;
    if (const auto callback = std::exchange(on_abandoned_, nullptr)) callback();
  }

  // gRPC fills these in when the call arrives.
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream{&context};

 private:
  void BeginReading() override {
    stream.Read(&request_, completions_.Expect(
                               [self = shared_from_this()](bool ok) { self->EndReading(ok); }));
  }

  void Refuse(const absl::Status& reason) override { Fail(reason); }

  void EndReading(bool ok) {
    LeaveGate();
    grpc::ByteBuffer request;
    request.Swap(&request_);
    if (ended_) return;
    if (!ok) return Fail(InvalidArgument("the call brought no request"));

    const auto size = static_cast<int64_t>(request.Length());
    if (const absl::Status status = charge_->Resize(2 * size); !status.ok()) return Fail(status);
    std::string bytes = Flatten(request);
    request.Clear();
    charge_->ForceResize(size);
    method_.handler(shared_from_this(), std::move(bytes));
  }

  void LeaveGate() {
    if (connection_) gate_.Leave(*std::exchange(connection_, std::nullopt), *this);
  }

  void EndAfterWrite(const absl::Status& reason) override {
    Abandon();
    status_ = ToGrpc(reason);
    WriteNext();
  }

  void CutOff(const absl::Status& reason) override {
    Abandon();
    grpc_call_cancel_with_status(context.c_call(), static_cast<grpc_status_code>(reason.code()),
                                 std::string(reason.message()).c_str(), nullptr);
  }

  void End(const absl::Status& status) {
    if (std::exchange(ended_, true)) return;
    on_abandoned_ = nullptr;
    outbox_.Close();
    status_ = ToGrpc(status);
    WriteNext();
  }

  // gRPC allows one write at a time. It buffers no more than that one for a client that has
  // stopped reading, since a write completes only when flow control has let all of it out.
  void WriteNext() {
    if (writing_ || (!outbox_.has_backlog() && !status_)) return;
    writing_ = true;
    void* tag = completions_.Expect([self = shared_from_this()](bool ok) {
      self->writing_ = false;
      self->outbox_.EndWrite();
      if (!ok) return self->Abandon();
      self->WriteNext();
    });
    if (!outbox_.has_backlog()) return stream.Finish(*std::exchange(status_, std::nullopt), tag);

    const grpc::ByteBuffer message = ToByteBuffer(outbox_.BeginWrite());
    if (!outbox_.has_backlog() && status_) {
      stream.WriteAndFinish(message, {}, *std::exchange(status_, std::nullopt), tag);
    } else {
      stream.Write(message, tag);
    }
  }

  const RpcMethod& method_;
  Completions& completions_;
  std::shared_ptr<Charge> charge_;

  UploadGate& gate_;
  std::optional<std::string> connection_;  // While in the gate.
  grpc::ByteBuffer request_;

  Outbox outbox_;
  std::optional<grpc::Status> status_;  // To follow the outbox.
  bool writing_ = false;
  bool ended_ = false;
  std::function<void()> on_abandoned_;
};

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
  Transport(const std::string& address, size_t max_request_bytes, Patience patience,
            std::vector<RpcService> services)
      : max_request_bytes_(static_cast<int64_t>(max_request_bytes)),
        uploads_(queued_, max_request_bytes_, patience),
        probe_uploads_(queued_, max_request_bytes_, patience),
        output_(0, patience) {
    SetCaps(kCapsWhileLoading);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    builder.SetMaxReceiveMessageSize(max_request_bytes);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinKeepaliveMs);
    builder.SetResourceQuota(quota_);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // It opens windows to megabytes.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
    for (RpcService& service : services) {
      builder.RegisterService(&services_.emplace_back(std::move(service)));
    }
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
  }

  ~Transport() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
    queue_->Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) CHECK_EQ(tag, &alarm_);
  }

  bool listening() const { return server_ != nullptr; }
  int port() const override { return port_; }

  void Start() override {
    thread_ = std::thread([this] { Run(); });
  }

  void Close() override {
    server_->Shutdown(std::chrono::system_clock::now() + kCloseGrace);
    Post([this] {
      closing_ = true;
      if (sweep_set_) sweep_alarm_.Cancel();
    });
    thread_.join();
  }

  void SetCaps(const RequestCaps& caps) override {
    queued_->set_cap_bytes(caps.queued_bytes);
    output_.set_cap_bytes(caps.unsent_bytes - 2 * kMaxPostedBytes);
    // Near this, gRPC frees its connections' read buffers. Past it, it ends calls at random: a last
    // resort, but it buffers a whole message before it looks at the size, even one of gigabytes.
    quota_.Resize(caps.queued_bytes + max_request_bytes_);
  }

  const std::shared_ptr<QueueBudget>& queue() const override { return queued_; }
  OutputBudget& output() override { return output_; }

  void Post(std::function<void()> task) override {
    {
      const absl::MutexLock lock(&mutex_);
      tasks_.push_back(std::move(task));
      if (std::exchange(alarm_set_, true)) return;
    }
    Wake();
  }

  void PostOutput(std::function<void()> task, int64_t bytes, bool urgent) override {
    {
      const absl::MutexLock lock(&mutex_);
      if (!HasRoomToPost()) mutex_.Await(absl::Condition(this, &Transport::HasRoomToPost));
      tasks_.push_back(std::move(task));
      posted_bytes_ += bytes;
      if (!urgent && posted_bytes_ < kMaxPostedBytes / 4) return;
      if (std::exchange(alarm_set_, true)) return;
    }
    Wake();
  }

 private:
  bool HasRoomToPost() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return posted_bytes_ < kMaxPostedBytes;
  }

  // Any later time would go through gRPC's timer thread.
  void Wake() { alarm_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &alarm_); }

  void Run() {
    pthread_setname_np(pthread_self(), "api-grpc");
    for (RawService& service : services_) {
      for (int index = 0; index < service.num_methods(); ++index) AwaitCall(service, index);
    }
    while (!closing_ || !completions_.empty()) {
      void* tag = nullptr;
      bool ok = false;
      CHECK(queue_->Next(&tag, &ok));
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
      if (queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) !=
          grpc::CompletionQueue::GOT_EVENT)
        return;
      completions_.Take(tag)(ok);
      Settle();
    }
  }

  void RunTasks() {
    if (num_calls_ > 1) std::this_thread::sleep_for(kGatherTime);
    std::vector<std::function<void()>> tasks;
    {
      const absl::MutexLock lock(&mutex_);
      tasks.swap(tasks_);
      posted_bytes_ = 0;
      alarm_set_ = false;
    }
    for (std::function<void()>& task : tasks) std::exchange(task, nullptr)();
  }

  void Settle() {
    uploads_.Admit();
    probe_uploads_.Admit();
    output_.Settle();
    const bool awaits_clients =
        output_.is_writing() || !uploads_.empty() || !probe_uploads_.empty();
    if (!awaits_clients || closing_ || std::exchange(sweep_set_, true)) return;
    sweep_alarm_.Set(queue_.get(), std::chrono::system_clock::now() + kSweepInterval,
                     completions_.Expect([this](bool) { Sweep(); }));
  }

  void Sweep() {
    sweep_set_ = false;
    const absl::Time now =
        absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
    uploads_.Sweep(now);
    probe_uploads_.Sweep(now);
    output_.Sweep(now, queued_->TakeWasShort());
  }

  void AwaitCall(RawService& service, int index) {
    const RpcMethod& method = service.method(index);
    const auto call = std::make_shared<GrpcCall>(
        method, completions_, method.is_probe ? probe_uploads_ : uploads_, output_);
    void* done = completions_.Expect([this, call](bool) {
      --num_calls_;
      call->Abandon();
    });
    call->context.AsyncNotifyWhenDone(done);

    void* arrived = completions_.Expect([this, &service, index, call, done](bool ok) {
      if (!ok) {
        completions_.Take(done);  // The server has shut down, and gRPC forgets this one.
        return;
      }
      ++num_calls_;
      AwaitCall(service, index);
      call->Arrive(queued_);
    });
    service.Request(index, *call, queue_.get(), arrived);
  }

  grpc::ResourceQuota quota_;
  std::list<RawService> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
  std::thread thread_;

  // Only `thread_` uses these.
  const int64_t max_request_bytes_;
  const std::shared_ptr<QueueBudget> queued_ = std::make_shared<QueueBudget>(0);
  UploadGate uploads_;
  UploadGate probe_uploads_;
  OutputBudget output_;
  grpc::Alarm sweep_alarm_;
  bool sweep_set_ = false;
  Completions completions_;
  int num_calls_ = 0;
  bool closing_ = false;

  grpc::Alarm alarm_;
  absl::Mutex mutex_;
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  int64_t posted_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool alarm_set_ ABSL_GUARDED_BY(mutex_) = false;
};

// gRPC does not say why it cannot bind, and is content with just one of a name's addresses.
absl::Status CheckCanBind(const std::string& host, int port, absl::string_view failure) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found)) {
    return InvalidArgument(failure, ": ", gai_strerror(error), "; check --host");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  bool bound = false;
  int error = 0;
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    const UniqueFd fd(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    if (fd && setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
        bind(fd.get(), address->ai_addr, address->ai_addrlen) == 0) {
      bound = true;
    } else if ((error = errno) == EADDRINUSE) {
      return absl::UnavailableError(absl::StrCat(
          failure, ": the port is in use; choose another --grpc-port, or 0 for any free one"));
    }
  }
  if (bound) return absl::OkStatus();
  return InvalidArgument(failure, ": ", std::strerror(error), "; check --host and --grpc-port");
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcTransport>> RpcTransport::Listen(
    const ListenOptions& options, Patience patience, std::vector<RpcService> services) {
  const std::string& host = options.host;
  const int port = options.grpc_port;
  // What matters comes back as a status, and no client may fill our log.
  gpr_set_log_function([](gpr_log_func_args* entry) { VLOG(1) << "gRPC: " << entry->message; });

  const std::string name(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  const std::string address = absl::StrContains(name, ':') ? absl::StrCat("[", name, "]:", port)
                                                           : absl::StrCat(name, ":", port);
  const std::string failure = absl::StrCat("cannot listen on ", address);
  if (port < 0 || port > UINT16_MAX) return InvalidArgument(failure, ": ports go from 0 to 65535");
  RETURN_IF_ERROR(CheckCanBind(name, port, failure));

  auto transport = std::make_unique<Transport>(address, options.max_request_bytes, patience,
                                               std::move(services));
  if (!transport->listening()) {
    RETURN_IF_ERROR(CheckCanBind(name, port, failure));  // Someone may have been quicker.
    return absl::UnavailableError(failure);
  }
  return transport;
}

}  // namespace lockstep
