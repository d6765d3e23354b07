#include "worker/api/listen_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <memory>
#include <set>
#include <utility>

#include "worker/base/address.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

in_port_t& PortOf(const addrinfo& address) {
  return address.ai_family == AF_INET6 ? reinterpret_cast<sockaddr_in6*>(address.ai_addr)->sin6_port
                                       : reinterpret_cast<sockaddr_in*>(address.ai_addr)->sin_port;
}

// Returns 0 or an errno.
int AddSocket(addrinfo& address, bool listens, Listeners& listeners) {
  UniqueFd fd(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd) return errno;
  const int on = 1;
  const int off = 0;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (address.ai_family == AF_INET6)
    setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  PortOf(address) = htons(listeners.port);
  if (bind(fd.get(), address.ai_addr, address.ai_addrlen) != 0) return errno;
  if (listens) {
    if (listen(fd.get(), kListenBacklog) != 0) return errno;
    if (getsockname(fd.get(), address.ai_addr, &address.ai_addrlen) != 0) return errno;
    listeners.port = ntohs(PortOf(address));
  }
  listeners.sockets.push_back(std::move(fd));
  return 0;
}

}  // namespace

ListenAddress::ListenAddress(absl::string_view host, int port, absl::string_view port_flag)
    : host_(WithoutBrackets(host)), port_(port), port_flag_(port_flag) {}

std::string ListenAddress::ToString() const { return JoinHostPort(host_, port_); }

absl::StatusOr<Listeners> ListenAddress::Bind(bool listens) const {
  const std::string failure = absl::StrCat("cannot listen on ", ToString());
  if (port_ < 0 || port_ > UINT16_MAX)
    return InvalidArgument(failure, ": ports go from 0 to 65535");
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host_.c_str(), nullptr, &hints, &found)) {
    return InvalidArgument(failure, ": ", gai_strerror(error), "; check --host");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  Listeners listeners{.port = port_};
  std::set<std::string> seen;  // /etc/hosts may give an address twice.
  int error = 0;
  for (addrinfo* address = found; address != nullptr; address = address->ai_next) {
    if (!seen.emplace(reinterpret_cast<char*>(address->ai_addr), address->ai_addrlen).second)
      continue;
    if ((error = AddSocket(*address, listens, listeners)) == EADDRINUSE) {
      return absl::UnavailableError(absl::StrCat(failure, ": the port is in use; choose another ",
                                                 port_flag_, ", or 0 for any free one"));
    }
  }
  if (!listeners.sockets.empty()) return listeners;
  return InvalidArgument(failure, ": ", std::strerror(error), "; check --host and ", port_flag_);
}

}  // namespace lockstep
