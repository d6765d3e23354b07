#include "worker/api/rpc_transport.h"

#include <netdb.h>
#include <pthread.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <deque>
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
#include <grpcpp/server_builder.h>
#include <grpcpp/support/async_stream.h>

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

// Each operation under way holds a reference to it.
class Call final : public RpcCall, public std::enable_shared_from_this<Call> {
 public:
  explicit Call(Completions& completions) : completions_(completions) {}

  void Send(std::string message) override {
    if (ended_) return;
    if (unsent_bytes_ > kMaxUnsentBytes) {
      Abandon();
      status_.emplace(grpc::StatusCode::RESOURCE_EXHAUSTED,
                      absl::StrCat("more than ", kMaxUnsentBytes,
                                   " bytes of the stream went unread; read it as it comes"));
    } else {
      Queue(std::move(message));
    }
    WriteNext();
  }

  void Finish(std::string last_message) override {
    if (std::exchange(ended_, true)) return;
    Queue(std::move(last_message));
    status_ = grpc::Status::OK;
    WriteNext();
  }

  void Fail(const absl::Status& error) override {
    if (std::exchange(ended_, true)) return;
    status_.emplace(static_cast<grpc::StatusCode>(error.code()),
                    std::string(error.message().substr(0, kMaxErrorBytes)));
    WriteNext();
  }

  void OnAbandoned(std::function<void()> callback) override { on_abandoned_ = std::move(callback); }

  bool ended() const override { return ended_; }

  // Nothing more can be delivered.
  void Abandon() {
    unsent_.clear();
    unsent_bytes_ = 0;
    status_.reset();
    if (!std::exchange(ended_, true) && on_abandoned_) on_abandoned_();
  }

  std::string TakeRequest() {
    std::vector<grpc::Slice> slices;
    CHECK(request.Dump(&slices).ok());
    std::string bytes;
    bytes.reserve(request.Length());
    for (const grpc::Slice& slice : slices) {
      bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
    }
    request.Clear();
    return bytes;
  }

  // gRPC fills these in when the call arrives.
  grpc::ServerContext context;
  grpc::ByteBuffer request;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer{&context};

 private:
  void Queue(std::string message) {
    unsent_bytes_ += sizeof(std::string) + message.size();
    unsent_.push_back(std::move(message));
  }

  // gRPC allows one write at a time.
  void WriteNext() {
    if (writing_ || (unsent_.empty() && !status_)) return;
    writing_ = true;
    void* tag = completions_.Expect([self = shared_from_this()](bool ok) {
      self->writing_ = false;
      if (!ok) return self->Abandon();
      self->WriteNext();
    });
    if (unsent_.empty()) return writer.Finish(*std::exchange(status_, std::nullopt), tag);

    const grpc::Slice slice(unsent_.front());
    const grpc::ByteBuffer message(&slice, 1);
    unsent_bytes_ -= sizeof(std::string) + slice.size();
    unsent_.pop_front();
    if (unsent_.empty() && status_) {
      writer.WriteAndFinish(message, {}, *std::exchange(status_, std::nullopt), tag);
    } else {
      writer.Write(message, tag);
    }
  }

  Completions& completions_;
  std::deque<std::string> unsent_;
  size_t unsent_bytes_ = 0;
  std::optional<grpc::Status> status_;  // To follow `unsent_`.
  bool writing_ = false;
  bool ended_ = false;
  std::function<void()> on_abandoned_;
};

// Registers methods as generated code does, but leaves their messages as bytes: gRPC would parse
// them on our one thread, and answer a bad one with INTERNAL.
class RawService final : public grpc::Service {
 public:
  explicit RawService(RpcService service) : methods_(std::move(service.methods)) {
    for (int index = 0; index < num_methods(); ++index) {
      const std::string& path =
          paths_.emplace_back(absl::StrCat("/", service.full_name, "/", methods_[index].name));
      AddMethod(new grpc::internal::RpcServiceMethod(
          path.c_str(), grpc::internal::RpcMethod::SERVER_STREAMING, nullptr));
      MarkMethodRaw(index);
    }
  }

  int num_methods() const { return methods_.size(); }
  const RpcMethod& method(int index) const { return methods_[index]; }

  void Request(int index, Call& call, grpc::ServerCompletionQueue* queue, void* tag) {
    RequestAsyncServerStreaming(index, &call.context, &call.request, &call.writer, queue, queue,
                                tag);
  }

 private:
  std::vector<RpcMethod> methods_;
  std::list<std::string> paths_;  // gRPC keeps pointers to them.
};

class Transport final : public RpcTransport {
 public:
  Transport(const std::string& address, size_t max_request_bytes,
            std::vector<RpcService> services) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    builder.SetMaxReceiveMessageSize(max_request_bytes);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinKeepaliveMs);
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
    Post([this] { closing_ = true; });
    thread_.join();
  }

  void Post(std::function<void()> task) override {
    {
      const absl::MutexLock lock(&mutex_);
      tasks_.push_back(std::move(task));
      if (std::exchange(alarm_set_, true)) return;
    }
    // Any later time would go through gRPC's timer thread.
    alarm_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &alarm_);
  }

  void PostQuietly(std::function<void()> task) override {
    const absl::MutexLock lock(&mutex_);
    tasks_.push_back(std::move(task));
  }

 private:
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
        RunTasks();
      } else {
        completions_.Take(tag)(ok);
      }
    }
  }

  void RunTasks() {
    if (num_calls_ > 1) std::this_thread::sleep_for(kGatherTime);
    std::vector<std::function<void()>> tasks;
    {
      const absl::MutexLock lock(&mutex_);
      tasks.swap(tasks_);
      alarm_set_ = false;
    }
    for (const std::function<void()>& task : tasks) task();
  }

  void AwaitCall(RawService& service, int index) {
    const auto call = std::make_shared<Call>(completions_);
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
      service.method(index).handler(call, call->TakeRequest());
    });
    service.Request(index, *call, queue_.get(), arrived);
  }

  std::list<RawService> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
  std::thread thread_;

  // Only `thread_` uses these.
  Completions completions_;
  int num_calls_ = 0;
  bool closing_ = false;

  grpc::Alarm alarm_;
  absl::Mutex mutex_;
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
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
    const std::string& host, int port, size_t max_request_bytes, std::vector<RpcService> services) {
  // What matters comes back as a status, and no client may fill our log.
  gpr_set_log_function([](gpr_log_func_args* entry) { VLOG(1) << "gRPC: " << entry->message; });

  const std::string name(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  const std::string address = absl::StrContains(name, ':') ? absl::StrCat("[", name, "]:", port)
                                                           : absl::StrCat(name, ":", port);
  const std::string failure = absl::StrCat("cannot listen on ", address);
  if (port < 0 || port > UINT16_MAX) return InvalidArgument(failure, ": ports go from 0 to 65535");
  RETURN_IF_ERROR(CheckCanBind(name, port, failure));

  auto transport = std::make_unique<Transport>(address, max_request_bytes, std::move(services));
  if (!transport->listening()) {
    RETURN_IF_ERROR(CheckCanBind(name, port, failure));  // Someone may have been quicker.
    return absl::UnavailableError(failure);
  }
  return transport;
}

}  // namespace lockstep
