#include "worker/cluster/rendezvous.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <thread>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <glog/logging.h>
#include <openssl/crypto.h>

#include "worker/base/address.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr std::chrono::milliseconds kPollTime(20);
constexpr size_t kMaxVisitors = 256;  // Then the oldest goes; if it is a follower, it tries again.
constexpr char kWelcome = 'w';

struct Password {
  Invitation::Secret token;
  int32_t rank;
};

// A socket on which a few bytes are expected.
struct Visitor {
  UniqueFd socket;
  std::string heard;

  // Whether `size` bytes have come in all. Closes the socket if they never will.
  bool HasSent(size_t size) {
    std::array<char, 64> buffer;
    if (heard.size() >= size) return true;
    const ssize_t count = recv(socket.get(), buffer.data(), size - heard.size(), 0);
    if (count > 0) heard.append(buffer.data(), count);
    if (count == 0 || (count < 0 && errno != EAGAIN)) socket = UniqueFd();
    return heard.size() == size;
  }

  // A new socket has room for it, and a failure shows in the next read.
  void Tell(const auto& value) const { send(socket.get(), &value, sizeof(value), MSG_NOSIGNAL); }

  bool BeganWith(const Invitation::Secret& secret) const {
    return CRYPTO_memcmp(heard.data(), secret.data(), secret.size()) == 0;
  }
};

void AwaitInput(std::deque<Visitor>& visitors, int listener = -1) {
  std::erase_if(visitors, [](const Visitor& visitor) { return !visitor.socket; });
  std::vector<pollfd> inputs = {{listener, POLLIN}};
  for (const Visitor& visitor : visitors) inputs.push_back({visitor.socket.get(), POLLIN});
  poll(inputs.data(), inputs.size(), kPollTime.count());
}

void SetOption(const UniqueFd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

// Binds or connects a new socket. None, with the reason in errno, if that fails at once.
UniqueFd SocketAt(const std::string& address, int port, decltype(connect) attach) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), absl::StrCat(port).c_str(), &hints, &found) != 0) {
    return UniqueFd();
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  UniqueFd opened(socket(found->ai_family, SOCK_STREAM | kFlags, 0));
  if (!opened) return opened;
  SetOption(opened, IPPROTO_TCP, TCP_NODELAY, 1);  // Accepted sockets inherit it.
  if (found->ai_family == AF_INET6) SetOption(opened, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const bool ok = attach(opened.get(), found->ai_addr, found->ai_addrlen) == 0;
  return ok || errno == EINPROGRESS ? std::move(opened) : UniqueFd();
}

// Those that mean something on another host.
std::vector<std::string> HostAddresses() {
  std::vector<std::string> addresses;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (!entry->ifa_addr || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    char text[NI_MAXHOST];
    const int error = getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), text, sizeof(text),
                                  nullptr, 0, NI_NUMERICHOST);
    if (error == 0 && !absl::StrContains(text, '%')) addresses.emplace_back(text);
  }
  freeifaddrs(first);
  return addresses;
}

Invitation::Secret NewSecret() {
  Invitation::Secret secret;
  PCHECK(getentropy(secret.data(), secret.size()) == 0);
  return secret;
}

}  // namespace

absl::StatusOr<Door> Door::Open(bool to_other_hosts) {
  Door door;
  door.addresses_ = to_other_hosts ? HostAddresses() : std::vector<std::string>{"127.0.0.1"};
  if (to_other_hosts) door.listener_ = SocketAt("::", 0, bind);
  if (!door.listener_) door.listener_ = SocketAt(to_other_hosts ? "0.0.0.0" : "127.0.0.1", 0, bind);
  sockaddr_in6 bound = {};  // Both families keep the port in the same place.
  socklen_t size = sizeof(bound);
  if (!door.listener_ || listen(door.listener_.get(), kListenBacklog) != 0 ||
      getsockname(door.listener_.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot open a port for the other ranks: ", std::strerror(errno)));
  }
  door.invitation_ = {ntohs(bound.sin6_port), NewSecret(), NewSecret()};
  return door;
}

std::vector<UniqueFd> Door::Admit(int num_ranks, absl::Duration timeout) const {
  const Clock::time_point deadline = Clock::now() + absl::ToChronoMilliseconds(timeout);
  std::vector<UniqueFd> sockets(num_ranks);
  std::deque<Visitor> visitors;
  for (int num_missing = num_ranks - 1; num_missing > 0 && Clock::now() < deadline;) {
    AwaitInput(visitors, listener_.get());
    if (UniqueFd socket(accept4(listener_.get(), nullptr, nullptr, kFlags)); socket) {
      visitors.emplace_back(std::move(socket)).Tell(invitation_.greeting);
      if (visitors.size() > kMaxVisitors) visitors.pop_front();
    }
    for (Visitor& visitor : visitors) {
      if (!visitor.HasSent(sizeof(Password))) continue;
      Password password;
      std::memcpy(&password, visitor.heard.data(), sizeof(password));
      if (visitor.BeganWith(invitation_.token) && password.rank > 0 && password.rank < num_ranks) {
        visitor.Tell(kWelcome);
        if (!std::exchange(sockets[password.rank], std::move(visitor.socket))) --num_missing;
      }
      visitor.socket = UniqueFd();
    }
  }
  return sockets;
}

absl::StatusOr<UniqueFd> Knock(const std::vector<std::string>& addresses,
                               const Invitation& invitation, int rank, absl::Duration timeout) {
  constexpr size_t kGreetingBytes = sizeof(invitation.greeting);
  const Clock::time_point deadline = Clock::now() + absl::ToChronoMilliseconds(timeout);
  const auto in_time = [&] { return Clock::now() < deadline; };
  while (in_time()) {
    std::deque<Visitor> tries;
    for (const std::string& address : addresses) {
      tries.emplace_back(SocketAt(address, invitation.port, connect));
    }
    std::deque<Visitor> chosen;
    while (chosen.empty() && !tries.empty() && in_time()) {
      AwaitInput(tries);
      for (Visitor& door : tries) {
        if (!door.HasSent(kGreetingBytes)) continue;
        if (chosen.empty() && door.BeganWith(invitation.greeting)) {
          door.Tell(Password{invitation.token, rank});
          chosen.emplace_back(std::move(door.socket));
        }
        door.socket = UniqueFd();
      }
    }
    for (; !chosen.empty() && in_time(); AwaitInput(chosen)) {
      if (chosen[0].HasSent(sizeof(kWelcome))) return std::move(chosen[0].socket);
    }
    std::this_thread::sleep_for(kPollTime);
  }
  return absl::UnavailableError(absl::StrCat(
      "cannot reach rank 0 at port ", invitation.port, " of ", absl::StrJoin(addresses, " or "),
      " within ", absl::FormatDuration(timeout), "; let the hosts reach each other's TCP ports"));
}

}  // namespace lockstep
