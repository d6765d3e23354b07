// Whether a word starts at a byte depends only on the kinds of characters around it. With one bit
// mask per kind, shifts bring the neighbours in line, and a pattern becomes a few lines of logic:
// `mask << 1` reads "follows", and `mask >> 1` "precedes".
#include "worker/text/word_patterns.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <vector>

#include <absl/strings/ascii.h>
#include <utf8proc.h>

#include "worker/base/utf8.h"
#include "worker/text/byte_block.h"
#include "worker/text/regex.h"

namespace lockstep {
namespace {

constexpr std::array<absl::string_view, 4> kRegexes = {
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)",
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
};

// Of a character beyond ASCII. The scanner stops at a rare one, so its digits and spaces are bytes.
enum Kind : uint8_t { kSign = 0, kLetter = 1, kRare = 2 };

// By code point, below 2^16. It asks the engine, so that both know the same version of Unicode.
std::vector<Kind> ListKinds() {
  std::string all;
  for (int32_t code = 0x80; code <= 0xFFFF; ++code) {
    if (!utf8proc_codepoint_valid(code)) continue;
    std::array<uint8_t, 4> bytes;
    all.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
  }
  std::vector<Kind> kinds(0x10000, kSign);
  const auto mark = [&](absl::string_view pattern, Kind kind) {
    const Regex regex = Regex::Compile(pattern).value();
    for (Regex::Match match = {0, 0}; match.end < all.size();) {
      match = regex.Find(all, match.end).value();
      absl::string_view run(all.data() + match.begin, match.end - match.begin);
      while (!run.empty()) kinds[PopFirstChar(run)] = kind;
    }
  };
  mark(R"(\p{L}+)", kLetter);
  mark(R"([\s\p{N}]+|(?i:s))", kRare);  // The long s can end a contraction.
  return kinds;
}

// The bytes of each kind of character, among the first `size` of a text.
struct Masks {
  size_t size;
  uint64_t letters;
  uint64_t digits;
  uint64_t white;  // All white space,
  uint64_t spaces;
  uint64_t newlines;
  uint64_t signs;  // All the rest.
  uint64_t apostrophes;
  uint64_t continuations;  // All but the first byte of each character.
};

Masks Classify(absl::string_view text) {
  const ByteBlock block(text);
  size_t size = std::min(text.size(), ByteBlock::kSize - 1);  // Its end needs a bit too.
  uint64_t letters = block.AsciiLetters();
  uint64_t continuations = 0;
  if (const uint64_t wide = block.Within(0x80, 0xFF)) {
    static const std::vector<Kind>& kinds = *new std::vector(ListKinds());
    continuations = block.Within(0x80, 0xBF);
    for (uint64_t leads = wide & ~continuations; leads != 0; leads &= leads - 1) {
      const size_t at = std::countr_zero(leads);
      absl::string_view rest(text.data() + at, text.size() - at);
      const char32_t code = PopFirstChar(rest);
      if (code > 0xFFFF || kinds[code] == kRare) {
        size = std::min(size, at);
        break;
      }
      letters |= uint64_t{kinds[code]} << at;
    }
    letters |= letters << 1 & continuations;
    letters |= letters << 1 & continuations;
  }
  const uint64_t known = BitsBelow(size);
  const uint64_t digits = block.Within('0', '9');
  const uint64_t spaces = block.Equal(' ');
  const uint64_t white = spaces | block.Within('\t', '\r');
  return {.size = size,
          .letters = letters & known,
          .digits = digits & known,
          .white = white & known,
          .spaces = spaces & known,
          .newlines = (block.Equal('\n') | block.Equal('\r')) & known,
          .signs = ~(letters | digits | white) & known,
          .apostrophes = block.Equal('\'') & known,
          .continuations = continuations};
}

uint64_t RunStarts(uint64_t mask) { return mask & ~(mask << 1); }

// The runs of `mask` that come right after a bit of `others`, and those right before one.
uint64_t RunsAfter(uint64_t others, uint64_t mask) { return mask & ~(mask + (others << 1 & mask)); }
uint64_t RunsBefore(uint64_t others, uint64_t mask) {
  uint64_t runs = others >> 1 & mask;
  for (int shift = 1; shift < 64 && runs != 0; shift *= 2) {
    runs |= runs >> shift & mask;
    mask &= mask >> shift;
  }
  return runs;
}

// Makes a word of each contraction that starts where a word does.
uint64_t CutContractions(absl::string_view text, uint64_t apostrophes, bool ignores_case,
                         uint64_t starts) {
  const auto letter = [&](size_t at) {
    return at >= text.size() ? '\0' : ignores_case ? absl::ascii_tolower(text[at]) : text[at];
  };
  for (apostrophes &= starts; apostrophes != 0; apostrophes &= apostrophes - 1) {
    const size_t at = std::countr_zero(apostrophes);
    const char first = letter(at + 1);
    const char second = letter(at + 2);
    const bool has_one = first == 's' || first == 't' || first == 'm' || first == 'd';
    const bool has_two =
        first == 'l' ? second == 'l' : (first == 'r' || first == 'v') && second == 'e';
    const uint64_t bit = uint64_t{1} << at;
    if (has_one || has_two) starts = (starts & ~(bit << 1)) | bit << (has_one ? 2 : 3);
  }
  return starts;
}

// A word is a run of one kind. White space gives up its last character, which joins the next run if
// it is a space.
uint64_t Gpt2Starts(const Masks& is, bool digits_stand_alone) {
  const uint64_t numbers = digits_stand_alone ? 0 : is.digits;
  const uint64_t runs = RunStarts(is.letters) | RunStarts(numbers) | RunStarts(is.signs);
  const uint64_t last_white = is.white & runs >> 1;
  return (runs & ~(is.spaces << 1)) | RunStarts(is.white) | last_white | (is.digits & ~numbers);
}

uint64_t Llama3Starts(const Masks& is, bool digits_stand_alone) {
  // Signs take a space before them and the newlines after them.
  const uint64_t signs = RunStarts(is.signs) & ~(is.spaces << 1);
  const uint64_t white = RunStarts(is.white & ~RunsAfter(is.signs, is.newlines));

  // White space breaks after its last newline, and before a last character that is no newline.
  const uint64_t blanks = is.white & ~is.newlines;
  const uint64_t indents = is.newlines << 1 & blanks & ~RunsBefore(is.newlines, blanks);
  const uint64_t last_blanks = blanks & (is.letters | is.digits | is.signs) >> 1;

  // Letters take a blank or a lone sign before them. The sum carries past a sign's further bytes.
  const uint64_t after_signs = ((signs << 1) + is.continuations) & ~is.continuations;
  const uint64_t letters = RunStarts(is.letters) & ~(blanks << 1) & ~after_signs;

  uint64_t digits = digits_stand_alone ? is.digits : 0;
  const uint64_t after_three = is.digits & is.digits << 1 & is.digits << 2;
  for (uint64_t next = RunStarts(is.digits); next != 0; next = next << 3 & after_three) {
    digits |= next;
  }
  return signs | white | indents | last_blanks | letters | digits;
}

}  // namespace

absl::string_view RegexOf(WordPattern pattern) { return kRegexes[static_cast<int>(pattern)]; }

std::optional<WordPattern> FindWordPattern(absl::string_view regex) {
  const auto found = std::ranges::find(kRegexes, regex);
  if (found == kRegexes.end()) return std::nullopt;
  return static_cast<WordPattern>(found - kRegexes.begin());
}

uint64_t FindWordEnds(WordPattern pattern, absl::string_view text) {
  using enum WordPattern;
  const Masks is = Classify(text);
  const bool is_gpt2 = pattern == kGpt2 || pattern == kDigitsThenGpt2;
  uint64_t starts =
      is_gpt2 ? Gpt2Starts(is, pattern == kDigitsThenGpt2) : Llama3Starts(is, pattern == kQwen);
  starts = CutContractions(text, is.apostrophes, /*ignores_case=*/!is_gpt2, starts);
  const uint64_t ends = starts & ~uint64_t{1};
  if (is.size == text.size()) return ends | uint64_t{1} << is.size;
  // The last word may go on, and how the last white space breaks depends on what follows it.
  return ends & BitsBelow(std::bit_width(is.letters | is.digits | is.signs));
}

}  // namespace lockstep
