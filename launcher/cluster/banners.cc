#include "launcher/cluster/banners.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

namespace lockstep {
namespace {

constexpr size_t kMaxLines = 100;  // Beyond that, the first rule was someone else's.
constexpr size_t kMaxNameSize = 24;

// The short one is for a TCP connection that failed.
bool IsRule(absl::string_view line) {
  return (line.size() == 74 || line.size() == 60) && line.find_first_not_of('-') == line.npos;
}

// As in "Local host: gpu1".
bool IsNamedValue(absl::string_view line) {
  return !line.empty() && absl::ascii_isupper(line.front()) && line.find(": ") < kMaxNameSize;
}

std::string Summarize(const std::vector<std::string>& lines) {
  if (lines.empty()) return "";
  const auto first_end = std::find_if(lines.begin() + 1, lines.end(), [](const std::string& line) {
    return line.empty() || IsNamedValue(line);
  });
  std::string summary = absl::StrJoin(lines.begin(), first_end, " ") + " ";
  summary.resize(std::min(summary.find(". "), summary.size() - 1));
  if (summary.ends_with(':')) summary.pop_back();
  std::vector<std::string> values;
  std::copy_if(first_end, lines.end(), std::back_inserter(values), IsNamedValue);
  return values.empty() ? summary : absl::StrCat(summary, " (", absl::StrJoin(values, "; "), ")");
}

}  // namespace

bool Banners::Take(absl::string_view line) {
  if (absl::StrContains(line, "plm:rsh: Warning: setpgid"))
    return true;  // It lost a harmless race.
  if (!IsRule(line)) {
    if (open_ && open_->size() == kMaxLines) open_.reset();
    if (open_) absl::RemoveExtraAsciiWhitespace(&open_->emplace_back(line));
    return open_.has_value();
  }
  if (!open_) {
    open_.emplace();
    return true;
  }
  // That one always comes before another, which says who and how.
  const std::string summary = Summarize(*std::exchange(open_, std::nullopt));
  if (!absl::StartsWith(summary, "Primary job terminated")) summaries_.push_back(summary);
  return true;
}

}  // namespace lockstep
