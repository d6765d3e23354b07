// GPT-2's alphabet, in which byte-level vocabularies are spelled: a printable character per byte.
#pragma once

#include <array>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <string>

#include <absl/container/fixed_array.h>
#include <absl/strings/string_view.h>

#include "worker/base/utf8.h"

namespace lockstep {

// Printable bytes stand for themselves; the other 68 take U+0100 onward.
inline constexpr std::array<char16_t, 256> kCharOfByte = [] {
  std::array<char16_t, 256> chars{};
  char16_t next_spare = 0x100;
  for (char16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    chars[byte] = printable ? byte : next_spare++;
  }
  return chars;
}();

// The inverse, with -1 for characters outside the alphabet.
inline int ByteOfChar(char32_t code) {
  static constexpr std::array<int16_t, 0x100 + 68> kBytes = [] {
    std::array<int16_t, 0x100 + 68> bytes{};
    bytes.fill(-1);
    for (int16_t byte = 0; byte < 256; ++byte) bytes[kCharOfByte[byte]] = byte;
    return bytes;
  }();
  return code < kBytes.size() ? kBytes[code] : -1;
}

// The bytes of a spelling, unless it has a character from outside the alphabet.
inline std::optional<std::string> BytesOf(absl::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const int byte = ByteOfChar(PopFirstChar(spelling));
    if (byte < 0) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// An index under 2^16.
inline uint32_t BytePair(uint8_t left, uint8_t right) { return left << 8 | right; }

// The pair of bytes where two spellings meet, if they are in the alphabet there. Neither is empty.
inline std::optional<uint32_t> JointOf(absl::string_view left, absl::string_view right) {
  const int last = ByteOfChar(PopLastChar(left));
  const int first = ByteOfChar(PopFirstChar(right));
  return last < 0 || first < 0 ? std::nullopt : std::optional(BytePair(last, first));
}

// Any bytes, spelled in the alphabet. Only a long text takes `memory`.
class SpelledBytes {
 public:
  SpelledBytes(absl::string_view bytes, std::pmr::memory_resource* memory)
      : room_(2 * bytes.size(), memory) {
    char* out = room_.data();
    for (const uint8_t byte : bytes) {
      const char16_t code = kCharOfByte[byte];
      out[0] = static_cast<char>(code < 0x80 ? code : 0xC0 | code >> 6);
      out[1] = static_cast<char>(0x80 | (code & 0x3F));
      out += code < 0x80 ? 1 : 2;
    }
    size_ = out - room_.data();
  }

  absl::string_view text() const { return {room_.data(), size_}; }

 private:
  absl::FixedArray<char, 256, std::pmr::polymorphic_allocator<char>> room_;
  size_t size_;
};

}  // namespace lockstep
