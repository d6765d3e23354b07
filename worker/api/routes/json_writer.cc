#include "worker/api/routes/json_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include "worker/base/json.h"

namespace lockstep {
namespace {

void AppendString(absl::string_view text, absl::Cord& out) {
  const auto is_plain = [](char c) { return absl::ascii_isprint(c) && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) return out.Append(absl::StrCat("\"", text, "\""));
  // Python's clients take these three for the end of an event's line.
  out.Append(
      absl::StrReplaceAll(ToJsonLine(Json(std::string(text))),
                          {{"\u0085", "\\u0085"}, {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}}));
}

absl::Cord Enclose(absl::string_view open, const absl::Cord& inside, absl::string_view close) {
  absl::Cord text(open);
  text.Append(inside);
  text.Append(close);
  return text;
}

}  // namespace

JsonText::JsonText(float number) {
  std::array<char, 32> digits{};
  char* const end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  const absl::string_view shortest(digits.data(), end - digits.data());
  text_ = shortest;
  // Typed clients refuse an integer here.
  if (shortest.find_first_of(".e") == absl::string_view::npos) text_.Append(".0");
}

JsonText::JsonText(absl::string_view text) { AppendString(text, text_); }

JsonText::JsonText(std::span<const int32_t> numbers)
    : text_(absl::StrCat("[", absl::StrJoin(numbers.begin(), numbers.end(), ","), "]")) {}

JsonText::JsonText(const JsonList& list) : text_(Enclose("[", list.items_, "]")) {}

JsonText::JsonText(const JsonObject& object) : text_(Enclose("{", object.members_, "}")) {}

JsonList& JsonList::Add(const JsonText& item) {
  if (!empty()) items_.Append(",");
  items_.Append(item.text());
  return *this;
}

JsonObject& JsonObject::Add(absl::string_view key, const JsonText& value) {
  if (!empty()) members_.Append(",");
  AppendString(key, members_);
  members_.Append(":");
  members_.Append(value.text());
  return *this;
}

absl::Cord Event(const JsonText& data) { return Enclose("data: ", data.text(), "\n\n"); }

}  // namespace lockstep
