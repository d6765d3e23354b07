#include "worker/text/stop_strings.h"

#include <algorithm>
#include <functional>
#include <utility>

#include <absl/strings/str_cat.h>

#include "worker/base/utf8.h"

namespace lockstep {

uint32_t StopStrings::Search::Advance(uint32_t size, char byte) const {
  while (size > 0 && text[size] != byte) size = borders[size - 1];
  return text[size] == byte ? size + 1 : 0;
}

StopStrings::StopStrings(std::vector<std::string> strings, bool releases_match)
    : releases_match_(releases_match) {
  std::ranges::sort(strings, std::greater(), &std::string::size);
  for (std::string& text : strings) {
    if (text.empty() || !IsUtf8(text)) continue;
    Search& search = searches_.emplace_back(Search{.text = std::move(text)});
    search.borders.resize(search.text.size());
    for (size_t i = 1; i < search.text.size(); ++i) {
      search.borders[i] = search.Advance(search.borders[i - 1], search.text[i]);
    }
  }
}

absl::string_view StopStrings::Held() const {
  const auto furthest = std::ranges::max_element(searches_, {}, &Search::matched_size);
  if (releases_match_ || furthest == searches_.end()) return {};
  return {furthest->text.data(), furthest->matched_size};
}

std::string StopStrings::Push(absl::string_view text) {
  if (matched_) return "";
  const absl::string_view held = Held();
  // The first `size` bytes of `held` followed by `text`.
  const auto release = [&](size_t size) {
    return absl::StrCat(held.substr(0, size), text.substr(0, size - std::min(size, held.size())));
  };
  for (size_t end = 1; end <= text.size(); ++end) {
    for (Search& search : searches_) {
      search.matched_size = search.Advance(search.matched_size, text[end - 1]);
      if (search.matched_size == search.text.size()) {
        matched_ = &search - searches_.data();
        return release(held.size() + end - (releases_match_ ? 0 : search.text.size()));
      }
    }
  }
  return release(held.size() + text.size() - Held().size());
}

std::string StopStrings::Flush() {
  if (matched_) return "";
  std::string held(Held());
  for (Search& search : searches_) search.matched_size = 0;
  return held;
}

}  // namespace lockstep
