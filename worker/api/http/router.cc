#include "worker/api/http/router.h"

#include <algorithm>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "worker/base/address.h"
#include "worker/base/random.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

// Unlike Quoted, for bytes that need not be UTF-8.
std::string Escaped(absl::string_view bytes) {
  constexpr size_t kMaxBytes = 200;
  return absl::StrCat("\"", absl::CHexEscape(bytes.substr(0, kMaxBytes)),
                      bytes.size() > kMaxBytes ? "...\"" : "\"");
}

std::string PathOf(absl::string_view target) {
  target = target.substr(0, target.find('?'));
  if (absl::ConsumePrefix(&target, "http://") || absl::ConsumePrefix(&target, "https://")) {
    const size_t slash = target.find('/');
    target = slash == absl::string_view::npos ? "/" : target.substr(slash);
  }
  std::string path;
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i] == '%' && i + 2 < target.size() && absl::ascii_isxdigit(target[i + 1]) &&
        absl::ascii_isxdigit(target[i + 2])) {
      path += absl::HexStringToBytes(target.substr(i + 1, 2));
      i += 2;
    } else {
      path += target[i];
    }
  }
  return path;
}

std::string RequestIdFor(const std::string& offered) {
  if (!offered.empty() && offered.size() <= kMaxRequestIdBytes &&
      std::ranges::all_of(offered, absl::ascii_isprint)) {
    return offered;
  }
  return RandomHex(16);
}

bool Matches(absl::string_view pattern, absl::string_view path) {
  return absl::ConsumeSuffix(&pattern, "*") ? absl::StartsWith(path, pattern) : path == pattern;
}

bool IsLoopbackOrigin(absl::string_view origin) {
  if (!absl::ConsumePrefix(&origin, "http://") && !absl::ConsumePrefix(&origin, "https://"))
    return false;
  const size_t colon = origin.find_last_not_of("0123456789");
  const bool has_port = colon != absl::string_view::npos && origin[colon] == ':';
  return IsLoopback(has_port ? origin.substr(0, colon) : origin);
}

}  // namespace

Router::Router(const ListenOptions& options, std::vector<HttpRoute> routes,
               ErrorFormat error_format)
    : routes_(std::move(routes)),
      error_format_(error_format),
      keys_(options.api_keys),
      allowed_origins_(options.allowed_origins),
      max_request_bytes_(options.max_request_bytes) {}

Routing Router::Route(const RequestHead& head) const {
  Routing routing{.path = PathOf(head.target), .request_id = RequestIdFor(head.request_id)};
  routing.headers = absl::StrCat("X-Request-Id: ", routing.request_id, "\r\n");
  routing.verdict = Judge(head, routing);
  const bool has_format = routing.route != nullptr && routing.route->error_format != nullptr;
  routing.error_format = has_format ? routing.route->error_format : error_format_;
  return routing;
}

std::optional<HttpVerdict> Router::Judge(const RequestHead& head, Routing& routing) const {
  const absl::string_view method = head.method == "HEAD" ? "GET" : absl::string_view(head.method);
  std::vector<absl::string_view> methods;
  for (const HttpRoute& route : routes_) {
    if (!Matches(route.path, routing.path)) continue;
    if (routing.route == nullptr || routing.route->method != method) routing.route = &route;
    if (std::ranges::count(methods, route.method) > 0) continue;
    methods.push_back(route.method);
    if (route.method == "GET") methods.push_back("HEAD");
  }

  if (head.origin) {
    const std::optional<std::string> allowed = AllowOrigin(*head.origin);
    if (!allowed) {
      return HttpVerdict{403, absl::PermissionDeniedError(absl::StrCat(
                                  "web pages from ", Escaped(*head.origin),
                                  " may not call this server; add that to its --allowed-origins"))};
    }
    absl::StrAppend(&routing.headers, "Access-Control-Allow-Origin: ", *allowed,
                    "\r\nAccess-Control-Expose-Headers: X-Request-Id\r\nVary: Origin\r\n");
    // Even for an unknown path, so that the page can go on to read the 404.
    if (method == "OPTIONS" && head.asks_about_method) {
      absl::StrAppend(&routing.headers,
                      "Access-Control-Allow-Methods: GET, HEAD, POST, *\r\n"
                      "Access-Control-Allow-Headers: Authorization, Content-Type, *\r\n"
                      "Access-Control-Max-Age: 600\r\n");
      return HttpVerdict{200};
    }
  }

  if (routing.route == nullptr) {
    return HttpVerdict{
        404, absl::NotFoundError(absl::StrCat("there is nothing at ", Escaped(routing.path)))};
  }
  if (routing.route->method != method) {
    const std::string allowed = absl::StrJoin(methods, ", ");
    absl::StrAppend(&routing.headers, "Allow: ", allowed, "\r\n");
    return HttpVerdict{405, InvalidArgument(Escaped(routing.path), " takes ", allowed, ", not ",
                                            Escaped(head.method))};
  }
  if (routing.route->needs_key) {
    if (absl::Status status = keys_.Check(head.authorization); !status.ok()) {
      absl::StrAppend(&routing.headers, "WWW-Authenticate: Bearer\r\n");
      return HttpVerdict{401, std::move(status)};
    }
  }
  if (head.is_compressed) {
    absl::StrAppend(&routing.headers, "Accept-Encoding: identity\r\n");
    return HttpVerdict{415, InvalidArgument("the request's body is compressed; send it as it is")};
  }
  return CheckBodySize(head.content_length.value_or(0));
}

std::optional<std::string> Router::AllowOrigin(const std::string& origin) const {
  if (allowed_origins_.empty() && IsLoopbackOrigin(origin)) return origin;
  for (const std::string& allowed : allowed_origins_) {
    if (allowed == "*") return allowed;
    if (absl::EqualsIgnoreCase(absl::StripSuffix(allowed, "/"), origin)) return origin;
  }
  return std::nullopt;
}

std::optional<HttpVerdict> Router::CheckBodySize(uint64_t bytes) const {
  if (bytes <= max_request_bytes_) return std::nullopt;
  return HttpVerdict{413, absl::ResourceExhaustedError(absl::StrCat(
                              "the request's body has at least ", bytes,
                              " bytes, but the server takes ", max_request_bytes_, "; send less"))};
}

int UsualHttpStatus(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

}  // namespace lockstep
