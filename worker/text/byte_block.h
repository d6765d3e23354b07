#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <absl/strings/string_view.h>

namespace lockstep {

// The first 64 bytes of a text, with zeros past its end, to be tested all at once. Bit i of a
// result is about byte i.
class ByteBlock {
 public:
  static constexpr size_t kSize = 64;

  explicit ByteBlock(absl::string_view text) {
    if (text.size() >= kSize) {
      std::memcpy(parts_.data(), text.data(), kSize);
    } else {
      parts_ = {};
      std::ranges::copy(text, reinterpret_cast<char*>(parts_.data()));
    }
  }

  uint64_t Equal(uint8_t byte) const {
    return Where([&](Bytes bytes) { return bytes == byte; });
  }

  uint64_t Within(uint8_t first, uint8_t last) const {
    const uint8_t span = last - first;
    return Where([&](Bytes bytes) { return bytes - first <= span; });
  }

  uint64_t AsciiLetters() const {
    return Where([](Bytes bytes) { return (bytes | 0x20) - 'a' <= 'z' - 'a'; });
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using Truths = char __attribute__((vector_size(16)));

  static uint64_t Bits(Truths truths) {
#ifdef __SSE2__
    return static_cast<uint32_t>(__builtin_ia32_pmovmskb128(truths));
#else
    uint64_t bits = 0;
    for (int i = 0; i < 16; ++i) bits |= (truths[i] & 1) << i;
    return bits;
#endif
  }

  uint64_t Where(auto test) const {
    const auto bits = [&](int part) { return Bits(Truths(test(parts_[part]))) << 16 * part; };
    return bits(0) | bits(1) | bits(2) | bits(3);
  }

  std::array<Bytes, 4> parts_;
};

// The bits below `position`, which is under 64.
inline uint64_t BitsBelow(size_t position) { return (uint64_t{1} << position) - 1; }

}  // namespace lockstep
