// Hosts as users write them: a name or an address, which for IPv6 may be in brackets.
#pragma once

#include <string>

#include <absl/strings/string_view.h>

namespace lockstep {

// The kernel cuts it to its own limit. SOMAXCONN is only 128 in the headers of an older glibc.
inline constexpr int kListenBacklog = 65535;

absl::string_view WithoutBrackets(absl::string_view host);

// "localhost:80" or "[::1]:80"
std::string JoinHostPort(absl::string_view host, int port);

// Whether it stands for every address of a machine.
bool IsWildcard(absl::string_view host);

bool IsLoopback(absl::string_view host);

}  // namespace lockstep
