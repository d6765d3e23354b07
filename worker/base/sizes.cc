#include "worker/base/sizes.h"

#include <cmath>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

namespace lockstep {
namespace {

constexpr absl::string_view kPrefixes = "KMGT";

std::optional<double> UnitFactor(absl::string_view unit) {
  if (unit.empty() || absl::EqualsIgnoreCase(unit, "B")) return 1;
  const size_t prefix = kPrefixes.find(absl::ascii_toupper(unit[0]));
  if (prefix == absl::string_view::npos) return std::nullopt;
  const absl::string_view rest = unit.substr(1);
  const bool binary =
      rest.empty() ? absl::ascii_isupper(unit[0]) : absl::EqualsIgnoreCase(rest, "iB");
  if (!binary && !rest.empty() && !absl::EqualsIgnoreCase(rest, "B")) return std::nullopt;
  return std::pow(binary ? 1024 : 1000, prefix + 1);
}

}  // namespace

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  double amount = static_cast<double>(bytes) / 1024;
  size_t prefix = 0;
  for (; amount >= 1024 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1024;
  return absl::StrFormat("%.1f %ciB", amount, kPrefixes[prefix]);
}

std::optional<int64_t> ParseSize(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  const absl::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  const std::optional<double> factor =
      UnitFactor(absl::StripLeadingAsciiWhitespace(text.substr(digits.size())));
  double amount = 0;
  if (!factor || !absl::SimpleAtod(digits, &amount) || amount * *factor >= 0x1p62) {
    return std::nullopt;
  }
  if (*factor == 1 && amount != std::floor(amount)) return std::nullopt;
  return std::llround(amount * *factor);
}

}  // namespace lockstep
