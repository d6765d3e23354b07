#include "worker/base/address.h"

#include <arpa/inet.h>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

namespace lockstep {

absl::string_view WithoutBrackets(absl::string_view host) {
  return absl::StripSuffix(absl::StripPrefix(host, "["), "]");
}

std::string JoinHostPort(absl::string_view host, int port) {
  host = WithoutBrackets(host);
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool IsWildcard(absl::string_view host) {
  host = WithoutBrackets(host);
  return host == "0.0.0.0" || host == "::";
}

bool IsLoopback(absl::string_view host) {
  if (in_addr address; inet_pton(AF_INET, std::string(host).c_str(), &address) == 1) {
    return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  return host == "localhost" || host == "::1" || host == "[::1]";
}

}  // namespace lockstep
