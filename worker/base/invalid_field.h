// An error in one field of a request. Some protocols report the field apart from the message.
#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "worker/base/status.h"

namespace lockstep {

inline constexpr char kFieldPayload[] = "lockstep/field";

// The message is `field`, followed by `pieces`.
template <typename... Pieces>
absl::Status InvalidField(absl::string_view field, const Pieces&... pieces) {
  absl::Status error = InvalidArgument(field, pieces...);
  error.SetPayload(kFieldPayload, absl::Cord(field));
  return error;
}

// As WithContext, and blames `field`.
inline absl::Status InField(absl::string_view field, const absl::Status& status) {
  absl::Status error = WithContext(field, status);
  error.SetPayload(kFieldPayload, absl::Cord(field));
  return error;
}

inline std::optional<std::string> FieldOf(const absl::Status& error) {
  const auto field = error.GetPayload(kFieldPayload);
  return field ? std::optional(std::string(*field)) : std::nullopt;
}

}  // namespace lockstep
