#pragma once

#include <cstddef>
#include <cstdint>

#include <absl/strings/string_view.h>

namespace lockstep::pytorch {

// The number in up to eight bytes.
inline uint64_t LittleEndian(absl::string_view bytes) {
  uint64_t number = 0;
  for (size_t i = bytes.size(); i-- > 0;) number = number << 8 | static_cast<uint8_t>(bytes[i]);
  return number;
}

}  // namespace lockstep::pytorch
