// Their mistake is a Status; ours is a CHECK.
//
// A message is one line for a user: the cause, with its values, then the way out. At launch the
// code picks the exit code (see ExitCode); in a request it becomes the gRPC status.
#pragma once

#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status lockstep_status = (expression); !lockstep_status.ok()) \
      return lockstep_status;                                               \
  } while (false)

#define ASSIGN_OR_RETURN(target, expression) \
  LOCKSTEP_ASSIGN_OR_RETURN(LOCKSTEP_JOIN(result_, __LINE__), target, expression)

#define LOCKSTEP_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return std::move(result).status();        \
  target = *std::move(result)
#define LOCKSTEP_JOIN(a, b) LOCKSTEP_JOIN_EXPANDED(a, b)
#define LOCKSTEP_JOIN_EXPANDED(a, b) a##b

namespace lockstep {

template <typename... Pieces>
absl::Status InvalidArgument(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Turns "message" into "context: message". OK stays OK.
inline absl::Status WithContext(absl::string_view context, const absl::Status& status) {
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

// 0 success, 1 a failure at run time, 2 bad usage or input, 3 the model does not fit.
inline int ExitCode(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return 0;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kUnimplemented:
      return 2;
    case absl::StatusCode::kOutOfRange:
      return 3;
    default:
      return 1;
  }
}

}  // namespace lockstep
