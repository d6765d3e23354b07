#include "worker/text/jinja/unicode.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <absl/strings/str_cat.h>
#include <utf8proc.h>

#include "worker/base/utf8.h"
#include "worker/text/jinja/budget.h"

namespace lockstep::jinja {
namespace {

absl::string_view LastChar(absl::string_view text) {
  size_t start = text.size() - 1;
  while (IsContinuationByte(text[start])) --start;
  return text.substr(start);
}

bool IsStripped(absl::string_view character, const std::string* chars) {
  if (chars == nullptr) return IsSpace(TakeChar(character));
  return Find(*chars, character) != absl::string_view::npos;
}

bool IsCased(char32_t c) { return IsLower(c) || IsUpper(c); }

// Some letters have no single capital and become several: ß is SS, or Ss in a title.
std::u32string SpellOut(char32_t c) {
  if (c < 0x80 || IsUpper(c)) return {c};
  std::array<int32_t, 4> folded;
  const ptrdiff_t size =
      utf8proc_decompose_char(c, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  return size > 1 ? std::u32string(folded.begin(), folded.begin() + size) : std::u32string{c};
}

void AppendLower(absl::string_view text, bool after_letter, std::string& out) {
  while (!text.empty()) {
    const char32_t c = TakeChar(text);
    absl::string_view rest = text;
    if (c == U'Σ' && after_letter && (rest.empty() || !IsCased(TakeChar(rest)))) {
      out += "ς";
    } else {
      out += c == U'İ' ? "i\u0307" : EncodeChar(utf8proc_tolower(c));
    }
    after_letter = IsCased(c);
  }
}

}  // namespace

char32_t TakeChar(absl::string_view& text) {
  Spend(1);
  return PopFirstChar(text);
}

std::string EncodeChar(char32_t c) {
  std::array<uint8_t, 4> bytes;
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(c, bytes.data())};
}

size_t CountChars(absl::string_view text) {
  SpendOnBytes(text.size());
  return text.size() - std::count_if(text.begin(), text.end(), IsContinuationByte);
}

size_t CharOffset(absl::string_view text, size_t index) {
  size_t offset = 0;
  while (offset < text.size() && (IsContinuationByte(text[offset]) || index-- > 0)) ++offset;
  SpendOnBytes(offset);
  return offset;
}

bool IsSpace(char32_t c) {
  const utf8proc_property_t& property = *utf8proc_get_property(c);
  return property.category == UTF8PROC_CATEGORY_ZS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_B ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool IsLetter(char32_t c) { return utf8proc_category_string(c)[0] == 'L'; }
bool IsDigit(char32_t c) { return utf8proc_category(c) == UTF8PROC_CATEGORY_ND; }
bool IsLower(char32_t c) { return utf8proc_category(c) == UTF8PROC_CATEGORY_LL; }
bool IsUpper(char32_t c) { return utf8proc_category(c) == UTF8PROC_CATEGORY_LU; }

bool IsPrintable(char32_t c) {
  const char major_category = utf8proc_category_string(c)[0];
  return c == ' ' || (major_category != 'C' && major_category != 'Z');
}

std::string EscapeChar(char32_t c) {
  if (c <= 0xFF) return absl::StrCat("\\x", absl::Hex(c, absl::kZeroPad2));
  if (c <= 0xFFFF) return absl::StrCat("\\u", absl::Hex(c, absl::kZeroPad4));
  return absl::StrCat("\\U", absl::Hex(c, absl::kZeroPad8));
}

std::string ToLower(absl::string_view text) {
  std::string lower;
  AppendLower(text, /*after_letter=*/false, lower);
  return lower;
}

std::string ToUpper(absl::string_view text) {
  std::string upper;
  while (!text.empty()) {
    for (const char32_t c : SpellOut(TakeChar(text))) upper += EncodeChar(utf8proc_toupper(c));
  }
  return upper;
}

std::string Capitalize(absl::string_view text) {
  if (text.empty()) return "";
  const std::u32string first = SpellOut(TakeChar(text));
  std::string result = EncodeChar(utf8proc_totitle(first[0]));
  for (const char32_t c : first.substr(1)) result += EncodeChar(c);
  AppendLower(text, IsCased(first[0]), result);
  return result;
}

size_t Find(absl::string_view text, absl::string_view part, size_t from) {
  const auto* match = static_cast<const char*>(
      memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t offset = match == nullptr ? text.size() : match - text.data();
  SpendOnBytes(offset - from + part.size());
  return match == nullptr ? absl::string_view::npos : offset;
}

absl::string_view StripLeft(absl::string_view text, const std::string* chars) {
  while (!text.empty()) {
    const absl::string_view first = text.substr(0, CharOffset(text, 1));
    if (!IsStripped(first, chars)) break;
    text.remove_prefix(first.size());
  }
  return text;
}

absl::string_view StripRight(absl::string_view text, const std::string* chars) {
  while (!text.empty() && IsStripped(LastChar(text), chars)) {
    text.remove_suffix(LastChar(text).size());
  }
  return text;
}

absl::string_view TakeLine(absl::string_view& text) {
  constexpr std::u32string_view kEndings = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  const absl::string_view whole = text;
  while (!text.empty()) {
    const size_t length = whole.size() - text.size();
    const char32_t c = TakeChar(text);
    if (kEndings.find(c) == std::u32string_view::npos) continue;
    if (c == '\r' && !text.empty() && text[0] == '\n') text.remove_prefix(1);
    return whole.substr(0, length);
  }
  return whole;
}

}  // namespace lockstep::jinja
