#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include <absl/strings/string_view.h>

namespace lockstep {

// Some words in a row at the start of a text. None is empty.
struct Words {
  void ForEach(auto on_word) const {
    size_t begin = 0;
    for (uint64_t rest = ends; rest != 0 || begin == 0; rest &= rest - 1) {
      const size_t end = rest == 0 ? text.size() : std::countr_zero(rest);
      on_word(absl::string_view(text.data() + begin, end - begin));
      begin = end;
    }
  }

  absl::string_view text;
  uint64_t ends = 0;  // Bit i is set if a word ends before byte i. With none, all the text is one.
};

}  // namespace lockstep
