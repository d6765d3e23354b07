#pragma once

#include <cstddef>
#include <string>

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// Text from a model's files, made fit for a message: one line of bounded length.
inline std::string QuoteFileText(absl::string_view text) {
  constexpr size_t kMaxBytes = 120;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMaxBytes)),
                      text.size() > kMaxBytes ? "...\"" : "\"");
}

}  // namespace lockstep
