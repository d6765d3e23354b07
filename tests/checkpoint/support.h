#pragma once

#include <cstdint>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

#include "tests/support/status.h"

namespace lockstep {

inline std::string SafetensorsBytes(absl::string_view header, absl::string_view data) {
  const uint64_t size = header.size();
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&size), sizeof(size)), header,
                      data);
}

// Bad input: exit code 2, and one line that contains `text`.
MATCHER_P(IsRefusedWith, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return ExitCode(status) == 2 && absl::StrContains(status.message(), text) &&
         !absl::StrContains(status.message(), '\n');
}

}  // namespace lockstep
