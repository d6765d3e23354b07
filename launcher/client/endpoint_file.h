// The file that `serve --endpoint-file` has rank 0 write.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "launcher/client/server_access.h"

namespace lockstep {

// Its gRPC address, and any key and certificate.
absl::StatusOr<ServerAccess> ReadEndpointFile(const std::string& path);

}  // namespace lockstep
