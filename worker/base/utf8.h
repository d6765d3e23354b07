#pragma once

#include <cstddef>
#include <cstdint>

#include <absl/strings/string_view.h>

namespace lockstep {

inline constexpr absl::string_view kReplacementChar = "\xEF\xBF\xBD";

inline bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

// The size of the character that `lead` starts, in valid text.
inline size_t CharSize(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

// Removes and returns the first character of valid text that is not empty.
inline char32_t PopFirstChar(absl::string_view& text) {
  const char* const bytes = text.data();
  const auto bits = [&](int i, int mask = 0x3F) { return static_cast<char32_t>(bytes[i] & mask); };
  const auto pop = [&](size_t size, char32_t code) {
    text.remove_prefix(size);
    return code;
  };
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return pop(1, lead);
  if (lead < 0xE0) return pop(2, bits(0, 0x1F) << 6 | bits(1));
  if (lead < 0xF0) return pop(3, bits(0, 0x0F) << 12 | bits(1) << 6 | bits(2));
  return pop(4, bits(0, 0x07) << 18 | bits(1) << 12 | bits(2) << 6 | bits(3));
}

// The same for the last character.
inline char32_t PopLastChar(absl::string_view& text) {
  size_t begin = text.size() - 1;
  while (IsContinuationByte(text[begin])) --begin;
  absl::string_view last = text.substr(begin);
  text.remove_suffix(last.size());
  return PopFirstChar(last);
}

struct ScannedChar {
  enum State { kWhole, kUnfinished, kInvalid };
  State state;
  size_t size;  // The bytes that are, or could have been, one character. At least 1.
};

// Judges the start of arbitrary bytes, by table 3-7 of the Unicode standard. Unlike utf8proc, it
// tells a character that more bytes could finish from one that none could.
inline ScannedChar ScanChar(absl::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {ScannedChar::kWhole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {ScannedChar::kInvalid, 1};
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;   // No overlong forms.
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;  // No surrogates; U+10FFFF.
  const size_t size = CharSize(bytes[0]);
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size()) return {ScannedChar::kUnfinished, i};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {ScannedChar::kInvalid, i};
  }
  return {ScannedChar::kWhole, size};
}

// The size of the longest prefix that is valid UTF-8.
inline size_t ValidUtf8Size(absl::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size()) {
    const ScannedChar next = ScanChar({bytes.data() + size, bytes.size() - size});
    if (next.state != ScannedChar::kWhole) break;
    size += next.size;
  }
  return size;
}

inline bool IsUtf8(absl::string_view bytes) { return ValidUtf8Size(bytes) == bytes.size(); }

}  // namespace lockstep
