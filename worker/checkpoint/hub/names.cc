#include "worker/checkpoint/hub/names.h"

#include <algorithm>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

namespace lockstep::hub {
namespace {

bool IsLowerHex(absl::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == absl::string_view::npos;
}

bool IsRepoIdPart(absl::string_view part) {
  const auto is_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  const auto is_allowed = [&](char c) { return is_word(c) || c == '-' || c == '.'; };
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         std::ranges::all_of(part, is_allowed);
}

}  // namespace

bool IsRepoId(absl::string_view text) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, '/');
  // In the cache, "--" stands for the slash.
  return parts.size() <= 2 && std::ranges::all_of(parts, IsRepoIdPart) &&
         !absl::StrContains(text, "--") && !absl::StrContains(text, "..");
}

bool IsSha1(absl::string_view text) { return text.size() == 40 && IsLowerHex(text); }

bool IsSha256(absl::string_view text) { return text.size() == 64 && IsLowerHex(text); }

bool IsContainedPath(absl::string_view text) {
  for (const absl::string_view part : absl::StrSplit(text, '/')) {
    if (part.empty() || part == "." || part == "..") return false;
  }
  return std::ranges::none_of(text, [](char c) { return absl::ascii_iscntrl(c) || c == '\\'; });
}

}  // namespace lockstep::hub
