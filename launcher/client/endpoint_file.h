// The file that `serve --endpoint-file` has rank 0 write.
#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "launcher/client/server_access.h"

namespace lockstep {

// Its gRPC address, and any key and certificate.
absl::StatusOr<ServerAccess> ReadEndpointFile(const std::string& path);

// Removes the file, unless another job has taken its path. Servers on different hosts can have the
// same loopback address, so the host of rank 0 counts too, if it is given.
void WithdrawEndpointFile(const std::string& path, const std::string& grpc_address,
                          const std::optional<std::string>& host);

}  // namespace lockstep
