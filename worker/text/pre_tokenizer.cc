#include "worker/text/pre_tokenizer.h"

#include <algorithm>
#include <bit>

#include <absl/strings/match.h>

#include "worker/text/byte_level.h"
#include "worker/text/normalizer.h"

namespace lockstep {
namespace {

using Split = PreTokenizer::Split;
using MarkSpaces = PreTokenizer::MarkSpaces;

struct Piece {
  absl::string_view text;
  bool starts_input;
};

// Whether two neighbouring spans, each a match or the text between matches, share a piece.
bool StayTogether(Split::Behavior behavior, bool left_is_match, bool right_is_match) {
  switch (behavior) {
    case Split::kMergedWithPrevious:
      return !left_is_match && right_is_match;
    case Split::kMergedWithNext:
      return left_is_match && !right_is_match;
    case Split::kContiguous:
      return left_is_match == right_is_match;
    default:
      return false;
  }
}

// One text's way through the steps.
class Pass {
 public:
  Pass(const PreTokenizer& pre_tokenizer, std::pmr::memory_resource* memory,
       absl::FunctionRef<void(Words)> on_words)
      : pre_tokenizer_(pre_tokenizer), memory_(memory), on_words_(on_words) {}

  void Feed(Piece piece, size_t step) {
    if (piece.text.empty()) return;
    if (step == pre_tokenizer_.steps.size()) return on_words_({piece.text});
    std::visit([&](const auto& kind) { Apply(kind, piece, step + 1); }, pre_tokenizer_.steps[step]);
  }

  const absl::Status& status() const { return status_; }

 private:
  void Apply(const Split& split, Piece piece, size_t next_step) {
    if (split.word_pattern && next_step == pre_tokenizer_.steps.size()) {
      return Scan(split, piece.text);
    }
    size_t begin = 0;  // The spans in [begin, end) wait to see if the next one joins them.
    size_t end = 0;
    bool last_is_match = false;
    const auto emit = [&] {
      if (split.behavior != Split::kRemoved || !last_is_match) {
        Feed({piece.text.substr(begin, end - begin), piece.starts_input && begin == 0}, next_step);
      }
      begin = end;
    };
    const auto add_span = [&](size_t span_end, bool is_match) {
      if (span_end == end) return;
      if (!StayTogether(split.behavior, last_is_match, is_match)) emit();
      end = span_end;
      last_is_match = is_match;
    };
    while (end < piece.text.size() && status_.ok()) {
      const absl::StatusOr<Regex::Match> match = split.regex.Find(piece.text, end);
      if (!match.ok()) return status_.Update(match.status());
      add_span(match->begin, split.invert);
      add_span(match->end, !split.invert);
    }
    emit();
  }

  // The same for a last step with a well-known pattern.
  void Scan(const Split& split, absl::string_view text) {
    while (!text.empty()) {
      if (const uint64_t ends = FindWordEnds(*split.word_pattern, text)) {
        on_words_({text, ends});
        text.remove_prefix(std::bit_width(ends) - 1);
        continue;
      }
      const absl::StatusOr<Regex::Match> match = split.regex.Find(text, 0);
      if (!match.ok()) return status_.Update(match.status());
      on_words_({text.substr(0, match->end)});
      text.remove_prefix(match->end);
    }
  }

  void Apply(const MarkSpaces& step, Piece piece, size_t next_step) {
    std::pmr::string marked(memory_);
    AppendReplaced(piece.text, " ", step.mark, marked);
    const bool wants_mark = step.prepend == MarkSpaces::kAlways ||
                            (step.prepend == MarkSpaces::kAtStartOfInput && piece.starts_input);
    if (wants_mark && !absl::StartsWith(marked, step.mark)) marked.insert(0, step.mark);
    Feed({marked, piece.starts_input}, next_step);
  }

  void Apply(PreTokenizer::SpellBytes, Piece piece, size_t next_step) {
    Feed({SpelledBytes(piece.text, memory_).text(), piece.starts_input}, next_step);
  }

  const PreTokenizer& pre_tokenizer_;
  std::pmr::memory_resource* memory_;
  absl::FunctionRef<void(Words)> on_words_;
  absl::Status status_;
};

}  // namespace

Split Split::IntoWords(WordPattern pattern) {
  return {.regex = Regex::Compile(RegexOf(pattern)).value(), .word_pattern = pattern};
}

absl::Status PreTokenizer::Apply(absl::string_view text, bool starts_input,
                                 std::pmr::memory_resource* memory,
                                 absl::FunctionRef<void(Words)> on_words) const {
  Pass pass(*this, memory, on_words);
  pass.Feed({text, starts_input}, 0);
  return pass.status();
}

bool PreTokenizer::SpellsBytes() const {
  return std::ranges::any_of(
      steps, [](const auto& step) { return std::holds_alternative<SpellBytes>(step); });
}

}  // namespace lockstep
