#include "launcher/client/endpoint_file.h"

#include <filesystem>

#include <nlohmann/json.hpp>

#include "worker/base/json.h"
#include "worker/base/status.h"

namespace lockstep {

absl::StatusOr<ServerAccess> ReadEndpointFile(const std::string& path) {
  ASSIGN_OR_RETURN(const Json endpoint, ReadJsonObject(path));
  if (!Member(endpoint, "grpc").is_string()) {
    return InvalidArgument(path, " has no \"grpc\" address; name the --endpoint-file of `serve`");
  }
  const auto text = [&](const char* key) {
    const Json& value = Member(endpoint, key);
    return value.is_string() ? value.get<std::string>() : "";
  };
  return ServerAccess{.address = text("grpc"),
                      .api_key = text("api_key"),
                      .pinned_certificate_file = text("tls_certificate")};
}

void WithdrawEndpointFile(const std::string& path, const std::string& grpc_address,
                          const std::optional<std::string>& host) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  const Json endpoint = ReadJsonObject(path).value_or(Json());
  const Json& ranks = Member(endpoint, "ranks");
  if (Member(endpoint, "grpc") != grpc_address || ranks.empty()) return;
  if (!host || Member(ranks.front(), "host") == *host) std::filesystem::remove(path, ignored);
}

}  // namespace lockstep
