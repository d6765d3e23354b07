#include "worker/text/pre_tokenizer.h"

#include <algorithm>

#include <absl/container/fixed_array.h>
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
       absl::FunctionRef<void(absl::string_view)> on_word)
      : pre_tokenizer_(pre_tokenizer), memory_(memory), on_word_(on_word) {}

  void Feed(Piece piece, size_t step) {
    if (piece.text.empty()) return;
    if (step == pre_tokenizer_.steps.size()) return on_word_(piece.text);
    std::visit([&](const auto& kind) { Apply(kind, piece, step + 1); }, pre_tokenizer_.steps[step]);
  }

  const absl::Status& status() const { return status_; }

 private:
  void Apply(const Split& split, Piece piece, size_t next_step) {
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

  void Apply(const MarkSpaces& step, Piece piece, size_t next_step) {
    std::pmr::string marked(memory_);
    AppendReplaced(piece.text, " ", step.mark, marked);
    const bool wants_mark = step.prepend == MarkSpaces::kAlways ||
                            (step.prepend == MarkSpaces::kAtStartOfInput && piece.starts_input);
    if (wants_mark && !absl::StartsWith(marked, step.mark)) marked.insert(0, step.mark);
    Feed({marked, piece.starts_input}, next_step);
  }

  void Apply(PreTokenizer::SpellBytes, Piece piece, size_t next_step) {
    absl::FixedArray<char, 256, std::pmr::polymorphic_allocator<char>> spelled(
        2 * piece.text.size(), memory_);
    char* out = spelled.data();
    for (const uint8_t byte : piece.text) {
      const char16_t code = kCharOfByte[byte];
      if (code < 0x80) {
        *out++ = static_cast<char>(code);
      } else {
        *out++ = static_cast<char>(0xC0 | code >> 6);
        *out++ = static_cast<char>(0x80 | (code & 0x3F));
      }
    }
    Feed({absl::string_view(spelled.data(), out - spelled.data()), piece.starts_input}, next_step);
  }

  const PreTokenizer& pre_tokenizer_;
  std::pmr::memory_resource* memory_;
  absl::FunctionRef<void(absl::string_view)> on_word_;
  absl::Status status_;
};

}  // namespace

absl::Status PreTokenizer::ForEachWord(absl::string_view text, bool starts_input,
                                       std::pmr::memory_resource* memory,
                                       absl::FunctionRef<void(absl::string_view)> on_word) const {
  Pass pass(*this, memory, on_word);
  pass.Feed({text, starts_input}, 0);
  return pass.status();
}

bool PreTokenizer::SpellsBytes() const {
  return std::ranges::any_of(
      steps, [](const auto& step) { return std::holds_alternative<SpellBytes>(step); });
}

}  // namespace lockstep
