#pragma once

#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <openssl/types.h>

#include "worker/api/options.h"

namespace lockstep {

// The server's certificate and its key, which are known to belong together.
struct TlsIdentity {
  std::string chain_pem;
  std::string key_pem;
  std::shared_ptr<SSL_CTX> context;  // Serves them, over TLS 1.2 or later.
};

// Nothing, if `options` ask for no TLS.
absl::StatusOr<std::optional<TlsIdentity>> LoadTlsIdentity(const ListenOptions& options);

}  // namespace lockstep
