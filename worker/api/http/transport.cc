#include "worker/api/http/transport.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <iterator>
#include <optional>
#include <thread>
#include <utility>

#include <absl/container/node_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <glog/logging.h>

#include "worker/api/http/calls.h"
#include "worker/api/http/connection.h"
#include "worker/api/listen_address.h"
#include "worker/api/tls.h"
#include "worker/base/clock.h"
#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

// Accepted past the limit, to be told so. Still more wait in the kernel.
constexpr int kMaxSurplusConnections = 64;
// For the model's files, MPI and gRPC.
constexpr int kOtherFiles = 512;

// Makes room for as many again of gRPC's connections. Returns how many of ours there is room for.
int RaiseFileLimit(int max_connections) {
  const int num_files = RaiseOpenFileLimit(int64_t{2} * max_connections + kOtherFiles);
  return std::min(max_connections, std::max(num_files - kOtherFiles, num_files / 2));
}

// What other threads have for the thread of the connections.
class Mailbox {
 public:
  struct Mail {
    std::vector<AnswerPart> parts;
    bool close = false;
  };

  int fd() const { return bell_.get(); }

  void Put(Mail mail) {
    {
      const absl::MutexLock lock(&mutex_);
      std::ranges::move(mail.parts, std::back_inserter(mail_.parts));
      mail_.close |= mail.close;
    }
    // Each write is an edge, so nobody needs to read it.
    PCHECK(eventfd_write(bell_.get(), 1) == 0);
  }

  Mail Take() {
    const absl::MutexLock lock(&mutex_);
    return std::exchange(mail_, {});
  }

 private:
  const UniqueFd bell_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  absl::Mutex mutex_;
  Mail mail_ ABSL_GUARDED_BY(mutex_);
};

class Transport final : public HttpTransport {
 public:
  Transport(Listeners listeners, std::shared_ptr<SSL_CTX> tls, EventLoop& loop,
            const std::shared_ptr<const Router>& router, Patience patience, int max_connections)
      : loop_(loop),
        port_(listeners.port),
        calls_(std::make_shared<HttpCalls>(loop, router,
                                           [mailbox = mailbox_](std::vector<AnswerPart> parts) {
                                             mailbox->Put({std::move(parts)});
                                           })),
        listeners_(std::move(listeners.sockets)),
        context_{router, loop.queue_budget(), std::move(tls), patience, max_connections} {
    PCHECK(Watch(mailbox_->fd(), EPOLLIN, kMailbox));
    for (const UniqueFd& listener : listeners_) PCHECK(Watch(listener.get(), EPOLLIN, kListener));
  }

  int port() const override { return port_; }

  void Start() override {
    thread_ = std::thread([this] { Run(); });
  }

  void Close() override {
    mailbox_->Put({.close = true});
    thread_.join();
  }

 private:
  // What an event is about. Each connection takes the next number.
  static constexpr uint64_t kMailbox = 0;
  static constexpr uint64_t kListener = 1;

  bool Watch(int fd, uint32_t events, uint64_t id) {
    epoll_event event{.events = events | EPOLLET, .data = {.u64 = id}};
    return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
  }

  void Run() {
    pthread_setname_np(pthread_self(), "api-http");
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);

    while (!context_.closing || (!connections_.empty() && context_.now < close_deadline_)) {
      AwaitEvents();
      AdvanceConnections();
      if (context_.queue->num_shortages() > num_shortages_) SweepBy(context_.now);
      if (context_.now >= next_sweep_) Sweep();
      if (clients_wait_) Accept();
      PostEvents();
    }
    for (auto& [id, connection] : connections_) connection.Close();
    connections_.clear();
    PostEvents();
  }

  void AwaitEvents() {
    const absl::Duration wait = std::min(next_sweep_, close_deadline_) - SteadyNow();
    const int64_t wait_ms = absl::ToInt64Milliseconds(absl::Ceil(wait, absl::Milliseconds(1)));
    std::array<epoll_event, 256> events;
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(),
                                 due_.empty() ? std::clamp<int64_t>(wait_ms, 0, INT32_MAX) : 0);
    PCHECK(count >= 0 || errno == EINTR);
    context_.now = SteadyNow();
    for (int i = 0; i < count; ++i) {
      const uint64_t id = events[i].data.u64;
      if (id == kMailbox) {
        ReadMail();
      } else if (id == kListener) {
        clients_wait_ = true;
      } else if (Connection* connection = MakeDue(id)) {
        connection->OnReady(/*hung_up=*/(events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) !=
                            0);
      }
    }
  }

  void ReadMail() {
    Mailbox::Mail mail = mailbox_->Take();
    if (mail.close) {
      context_.closing = true;
      close_deadline_ = context_.now + kCloseGrace;
      listeners_.clear();
      for (const auto& [id, connection] : connections_) MakeDue(id)->CloseAfterAnswer();
    }
    for (AnswerPart& part : mail.parts) {
      if (Connection* connection = MakeDue(part.id.connection))
        connection->Deliver(std::move(part));
    }
  }

  // Null if it has gone.
  Connection* MakeDue(uint64_t id) {
    const auto found = connections_.find(id);
    if (found == connections_.end()) return nullptr;
    due_.push_back(id);
    return &found->second;
  }

  void AdvanceConnections() {
    std::vector<uint64_t> due = std::exchange(due_, {});
    std::ranges::sort(due);
    due.erase(std::ranges::unique(due).begin(), due.end());
    for (const uint64_t id : due) {
      Connection& connection = connections_.at(id);
      const bool has_more = connection.Advance();
      if (connection.closed()) {
        connections_.erase(id);
        continue;
      }
      if (has_more) due_.push_back(id);
      SweepBy(connection.next_sweep());
    }
  }

  // A sweep visits every connection, so they are kept apart.
  void SweepBy(absl::Time time) {
    next_sweep_ = std::min(next_sweep_, std::max(time, last_sweep_ + kSweepInterval));
  }

  void Sweep() {
    const int64_t before = std::exchange(num_shortages_, context_.queue->num_shortages());
    const bool room_is_wanted = std::exchange(was_full_, false) || num_shortages_ > before;
    last_sweep_ = context_.now;
    next_sweep_ = absl::InfiniteFuture();
    for (auto& [id, connection] : connections_) {
      if (connection.Sweep(room_is_wanted)) due_.push_back(id);
      SweepBy(connection.next_sweep());
    }
    AdvanceConnections();
  }

  void Accept() {
    clients_wait_ = false;
    for (const UniqueFd& listener : listeners_) {
      if (!AcceptAll(listener.get())) clients_wait_ = true;
    }
  }

  // False if clients are left waiting: they are tried again whenever the thread wakes.
  bool AcceptAll(int listener) {
    while (std::ssize(connections_) < context_.connection_limit() + kMaxSurplusConnections) {
      UniqueFd fd(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!fd && errno == EAGAIN) return true;
      if (!fd && errno == ECONNABORTED) continue;
      if (!fd || !Watch(fd.get(), EPOLLIN | EPOLLOUT | EPOLLRDHUP, ++last_id_)) break;

      if (IsFull()) WantRoom();
      if (IsFull() && context_.now >= next_sweep_) Sweep();
      connections_.try_emplace(last_id_, context_, last_id_, std::move(fd),
                               /*is_surplus=*/IsFull());
    }
    WantRoom();
    return false;
  }

  bool IsFull() const { return std::ssize(connections_) >= context_.connection_limit(); }

  void WantRoom() {
    was_full_ = true;
    SweepBy(context_.now);
  }

  void PostEvents() {
    if (context_.events.empty()) return;
    loop_.Post([calls = calls_, events = std::exchange(context_.events, {})] {
      for (const CallEvent& event : events) calls->Handle(event);
    });
  }

  EventLoop& loop_;
  const int port_;
  // The loop may run our last tasks when this object has gone.
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  const std::shared_ptr<HttpCalls> calls_;
  std::thread thread_;

  // Only `thread_` uses these.
  const UniqueFd epoll_{epoll_create1(EPOLL_CLOEXEC)};
  std::vector<UniqueFd> listeners_;
  bool clients_wait_ = false;

  ConnectionContext context_;
  absl::node_hash_map<uint64_t, Connection> connections_;
  uint64_t last_id_ = kListener;
  std::vector<uint64_t> due_;  // To be advanced.

  absl::Time last_sweep_ = absl::InfinitePast();
  absl::Time next_sweep_ = absl::InfiniteFuture();
  absl::Time close_deadline_ = absl::InfiniteFuture();
  int64_t num_shortages_ = 0;  // At the last sweep.
  bool was_full_ = false;      // Since then.
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpTransport>> HttpTransport::Listen(
    const ListenOptions& options, Patience patience, EventLoop& loop, std::vector<HttpRoute> routes,
    ErrorFormat error_format, int max_connections) {
  ASSIGN_OR_RETURN(const std::optional<TlsIdentity> identity, LoadTlsIdentity(options));
  ASSIGN_OR_RETURN(Listeners listeners,
                   ListenAddress(options.host, options.http_port, "--port").Listen());
  return std::make_unique<Transport>(
      std::move(listeners), identity ? identity->context : nullptr, loop,
      std::make_shared<Router>(options, std::move(routes), error_format), patience,
      RaiseFileLimit(max_connections));
}

}  // namespace lockstep
