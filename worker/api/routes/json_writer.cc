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

void AppendString(absl::string_view text, TextBuffer& out) {
  const auto is_plain = [](char c) { return absl::ascii_isprint(c) && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) return out.Append(absl::StrCat("\"", text, "\""));
  // Python's clients take these three for the end of an event's line.
  out.Append(
      absl::StrReplaceAll(ToJsonLine(Json(std::string(text))),
                          {{"\u0085", "\\u0085"}, {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}}));
}

TextBuffer Enclose(absl::string_view open, const TextBuffer& inside, absl::string_view close) {
  TextBuffer text;
  text.Append(open);
  text.Append(inside);
  text.Append(close);
  return text;
}

}  // namespace

void TextBuffer::Append(absl::string_view text) {
  constexpr size_t kMaxTailBytes = 480;
  if (tail_.size() + text.size() <= kMaxTailBytes) {
    tail_.append(text.data(), text.size());
    return;
  }
  head_.Append(tail_);
  head_.Append(text);
  tail_.clear();
}

void TextBuffer::Append(const TextBuffer& other) {
  constexpr size_t kMaxCopiedBytes = 64 << 10;
  if (other.head_.size() > kMaxCopiedBytes) {
    head_.Append(tail_);
    head_.Append(other.head_);
    tail_.clear();
  } else if (!other.head_.empty()) {
    for (const absl::string_view chunk : other.head_.Chunks()) Append(chunk);
  }
  Append(other.tail_);
}

absl::Cord TextBuffer::ToCord() const {
  absl::Cord text = head_;
  text.Append(tail_);
  return text;
}

JsonText::JsonText(float number) {
  std::array<char, 32> digits{};
  char* const end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  const absl::string_view shortest(digits.data(), end - digits.data());
  text_.Append(shortest);
  // Typed clients refuse an integer here.
  if (shortest.find_first_of(".e") == absl::string_view::npos) text_.Append(".0");
}

JsonText::JsonText(absl::string_view text) { AppendString(text, text_); }

JsonText::JsonText(std::span<const int32_t> numbers) {
  text_.Append(absl::StrCat("[", absl::StrJoin(numbers.begin(), numbers.end(), ","), "]"));
}

JsonText::JsonText(const JsonList& list) : text_(Enclose("[", list.items_, "]")) {}

JsonText::JsonText(const JsonObject& object) : text_(Enclose("{", object.members_, "}")) {}

JsonList& JsonList::Add(const JsonText& item) {
  if (!empty()) items_.Append(",");
  items_.Append(item.buffer());
  return *this;
}

JsonObject& JsonObject::Add(absl::string_view key, const JsonText& value) {
  if (!empty()) members_.Append(",");
  AppendString(key, members_);
  members_.Append(":");
  members_.Append(value.buffer());
  return *this;
}

absl::Cord Event(const JsonText& data) { return Enclose("data: ", data.buffer(), "\n\n").ToCord(); }

}  // namespace lockstep
