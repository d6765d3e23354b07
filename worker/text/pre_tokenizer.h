#pragma once

#include <memory_resource>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "worker/text/regex.h"
#include "worker/text/word_patterns.h"
#include "worker/text/words.h"

namespace lockstep {

// Cuts normalized text into the words that BPE sees. Each step hands its pieces straight to the
// next, so the words of a long text are never all in memory.
struct PreTokenizer {
  struct Split {
    // What becomes of a match.
    enum Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

    static Split IntoWords(WordPattern pattern);

    Regex regex;
    Behavior behavior = kIsolated;
    bool invert = false;                      // Treat the text between matches as the matches.
    std::optional<WordPattern> word_pattern;  // Set by IntoWords.
  };

  // Replaces spaces with `mark`, and puts one before a piece that does not start with it.
  struct MarkSpaces {
    enum Prepend { kAlways, kAtStartOfInput, kNever };

    std::string mark;
    Prepend prepend = kAlways;
  };

  // Spells each byte in the byte-level alphabet.
  struct SpellBytes {};

  // Hands all the words of `text`, which is valid UTF-8, to `on_words`, a few at a time.
  absl::Status Apply(absl::string_view text, bool starts_input, std::pmr::memory_resource* memory,
                     absl::FunctionRef<void(Words)> on_words) const;

  bool SpellsBytes() const;

  std::vector<std::variant<Split, MarkSpaces, SpellBytes>> steps;
};

}  // namespace lockstep
