#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

#include "worker/base/utf8.h"

namespace lockstep {

// Text from outside, made fit for a message: in quotes, on one line, and of bounded length.
inline std::string Quoted(absl::string_view text) {
  size_t size = std::min<size_t>(text.size(), 200);
  while (size > 0 && size < text.size() && IsContinuationByte(text[size])) --size;
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text.substr(0, size)),
                      size < text.size() ? "...\"" : "\"");
}

}  // namespace lockstep
