#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// Text from outside, made fit for a message: in quotes, on one line, and of bounded length.
inline std::string Quoted(absl::string_view text) {
  size_t size = std::min<size_t>(text.size(), 200);
  const auto continues_a_character = [](char byte) { return (byte & 0xc0) == 0x80; };
  while (size > 0 && size < text.size() && continues_a_character(text[size])) --size;
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text.substr(0, size)),
                      size < text.size() ? "...\"" : "\"");
}

}  // namespace lockstep
