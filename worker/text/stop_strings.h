#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

namespace lockstep {

// Passes a stream of text through until one of some strings appears in it. The one that is complete
// first wins, and the longest of those, so the result does not depend on how the stream is cut.
// A byte costs amortized constant time per string, however long the strings are.
class StopStrings {
 public:
  // Strings that are empty or not UTF-8 never match. With `releases_match`, the string that appears
  // is passed through too, and nothing is held back.
  explicit StopStrings(std::vector<std::string> strings, bool releases_match = false);

  // The memory that the search for `stop` holds, at most.
  static size_t BytesFor(const std::string& stop) {
    return 3 * sizeof(Search) + stop.capacity() + stop.size() * sizeof(uint32_t);
  }

  // The text that can no longer be part of a stop string.
  std::string Push(absl::string_view text);

  // The start of a stop string that is held back, when no more text will come.
  std::string Flush();

  bool empty() const { return searches_.empty(); }
  const std::string* matched() const { return matched_ ? &searches_[*matched_].text : nullptr; }

 private:
  // The Knuth-Morris-Pratt search for one string.
  struct Search {
    // How many bytes match once `byte` follows `size` matching ones.
    uint32_t Advance(uint32_t size, char byte) const;

    std::string text;
    std::vector<uint32_t> borders;  // [i]: the longest proper prefix of text[0..i] that ends it.
    uint32_t matched_size = 0;
  };

  // Text is held only while it is the start of a stop string, so it needs no buffer of its own.
  absl::string_view Held() const;

  std::vector<Search> searches_;  // The longest first.
  bool releases_match_;
  std::optional<size_t> matched_;
};

}  // namespace lockstep
