#pragma once

#include <memory_resource>
#include <string>
#include <variant>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "worker/text/regex.h"

namespace lockstep {

// Cuts normalized text into the words that BPE sees. Each step hands its pieces straight to the
// next, so the words of a long text are never all in memory.
struct PreTokenizer {
  struct Split {
    // What becomes of a match.
    enum Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

    Regex regex;
    Behavior behavior = kIsolated;
    bool invert = false;  // Treat the text between matches as the matches.
  };

  // Replaces spaces with `mark`, and puts one before a piece that does not start with it.
  struct MarkSpaces {
    enum Prepend { kAlways, kAtStartOfInput, kNever };

    std::string mark;
    Prepend prepend = kAlways;
  };

  // Spells each byte in the byte-level alphabet.
  struct SpellBytes {};

  // Calls `on_word` with each word of `text`, which is valid UTF-8. No word is empty.
  absl::Status ForEachWord(absl::string_view text, bool starts_input,
                           std::pmr::memory_resource* memory,
                           absl::FunctionRef<void(absl::string_view)> on_word) const;

  bool SpellsBytes() const;

  std::vector<std::variant<Split, MarkSpaces, SpellBytes>> steps;
};

}  // namespace lockstep
