// GPT-2's alphabet, in which byte-level vocabularies are spelled: a printable character per byte.
#pragma once

#include <array>
#include <cstdint>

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
inline constexpr std::array<int16_t, 0x100 + 68> kByteOfChar = [] {
  std::array<int16_t, 0x100 + 68> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kCharOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace lockstep
