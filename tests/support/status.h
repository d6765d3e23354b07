#pragma once

#include <ostream>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/strings/match.h>
#include <gmock/gmock.h>

#include "worker/base/status.h"

namespace lockstep {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }

template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// A Status or StatusOr with this code, whose message contains `text`.
MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && absl::StrContains(status.message(), text);
}

}  // namespace lockstep

#define EXPECT_OK(expression) EXPECT_EQ(::lockstep::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::lockstep::StatusOf(expression), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(target, expression)        \
  auto LOCKSTEP_JOIN(result_, __LINE__) = (expression); \
  ASSERT_OK(LOCKSTEP_JOIN(result_, __LINE__));          \
  target = *std::move(LOCKSTEP_JOIN(result_, __LINE__))
