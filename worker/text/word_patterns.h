// The patterns by which most byte-level vocabularies split text into words, and a scanner that does
// their work a block of bytes at a time, several times faster than the regular expression.
#pragma once

#include <cstdint>
#include <optional>

#include <absl/strings/string_view.h>

namespace lockstep {

enum class WordPattern {
  kGpt2,
  kDigitsThenGpt2,  // SmolLM2's two steps in one: each digit is cut out first.
  kLlama3,
  kQwen,  // Llama 3's, but for a word per digit.
};

// The regular expression. Its matches cover any text, and none looks behind its start.
absl::string_view RegexOf(WordPattern pattern);
std::optional<WordPattern> FindWordPattern(absl::string_view regex);

// Finds the first words of `text`, which is valid UTF-8 and not empty: bit i is set if one ends
// before byte i. It finds none if the first is long or has a rare character in or right after it,
// and leaves that word to the regular expression.
uint64_t FindWordEnds(WordPattern pattern, absl::string_view text);

}  // namespace lockstep
