#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/api/api_keys.h"
#include "worker/api/http/route.h"
#include "worker/api/http/wire.h"
#include "worker/api/options.h"

namespace lockstep {

// An answer that no handler has a part in: a refusal, or, if `error` is OK, one without a body.
struct HttpVerdict {
  int status;
  absl::Status error;
};

struct Routing {
  const HttpRoute* route = nullptr;  // With a verdict, any that has the path, or none.
  ErrorFormat error_format = nullptr;
  std::string path;
  std::string request_id;
  std::string headers;  // For whatever answers, each with its line end.
  std::optional<HttpVerdict> verdict;
};

// Decides what becomes of a request from its head alone. Any thread may call it.
class Router {
 public:
  Router(const ListenOptions& options, std::vector<HttpRoute> routes, ErrorFormat error_format);

  Routing Route(const RequestHead& head) const;

  // For a request whose head cannot be read.
  ErrorFormat error_format() const { return error_format_; }

  // Nothing, unless a body of this size is too large.
  std::optional<HttpVerdict> CheckBodySize(uint64_t bytes) const;

 private:
  std::optional<HttpVerdict> Judge(const RequestHead& head, Routing& routing) const;
  std::optional<std::string> AllowOrigin(const std::string& origin) const;

  const std::vector<HttpRoute> routes_;
  const ErrorFormat error_format_;
  const ApiKeys keys_;
  const std::vector<std::string> allowed_origins_;
  const uint64_t max_request_bytes_;
};

// What an error is in plain HTTP.
int UsualHttpStatus(absl::StatusCode code);

}  // namespace lockstep
