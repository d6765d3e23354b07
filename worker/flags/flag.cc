#include "worker/flags/flag.h"

#include <algorithm>
#include <iterator>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "worker/base/quote.h"

namespace lockstep {

Flags AllFlags(JobOptions& options) {
  Flags flags = EnforcedFlags(options);
  std::ranges::move(ForeignFlags(), std::back_inserter(flags));
  return flags;
}

const Flag* FindFlag(const Flags& flags, absl::string_view name) {
  const std::string dashed = absl::StrReplaceAll(name, {{"_", "-"}});
  for (const Flag& flag : flags) {
    if (std::ranges::count(flag.names, dashed) > 0) return &flag;
  }
  return nullptr;
}

std::string QuotedName(absl::string_view word) {
  const size_t end = word.find_first_of(" \t\n=:,");
  return end == word.npos ? Quoted(word) : Quoted(absl::StrCat(word.substr(0, end + 1), "..."));
}

Setting NameSetting(const Flags& flags, absl::string_view name, Setting::Source source) {
  Setting setting = {.flag = FindFlag(flags, name), .source = source, .origin = std::string(name)};
  if (setting.flag != nullptr) return setting;

  if (const size_t dot = name.find('.'); dot != absl::string_view::npos) {
    const Flag* object = FindFlag(flags, name.substr(0, dot));
    if (object != nullptr && object->takes == Flag::Takes::kObject) setting.flag = object;
    setting.member = std::string(name.substr(dot + 1));
  } else if (absl::StartsWith(name, "--no-") || absl::StartsWith(name, "--no_")) {
    const Flag* toggle = FindFlag(flags, absl::StrCat("--", name.substr(5)));
    if (toggle != nullptr && toggle->takes == Flag::Takes::kSwitch) setting.flag = toggle;
    setting.negated = true;
  }
  return setting;
}

}  // namespace lockstep
