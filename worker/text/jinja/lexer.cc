#include "worker/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "worker/text/jinja/error.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = absl::string_view::npos;

// The sign in `{%-` or `{%+`, or '\0'.
char TakeSign(absl::string_view& text) {
  if (absl::ConsumePrefix(&text, "-")) return '-';
  return absl::ConsumePrefix(&text, "+") ? '+' : '\0';
}

// Removes `close` with its sign and the white space that goes with it, if `text` starts so.
bool TakeClose(absl::string_view& text, absl::string_view close, bool trim_newline) {
  absl::string_view rest = text;
  const char sign = TakeSign(rest);
  if (!absl::ConsumePrefix(&rest, close) || (sign == '+' && !trim_newline)) return false;
  if (sign == '-') rest = StripLeft(rest);
  if (sign == '\0' && trim_newline) absl::ConsumePrefix(&rest, "\n");
  text = rest;
  return true;
}

// Removes the rest of a block tag that holds `word` alone, if `text` starts with one.
bool TakeBareTag(absl::string_view& text, absl::string_view word, bool trim_newline) {
  absl::string_view rest = StripLeft(text);
  if (!absl::ConsumePrefix(&rest, word)) return false;
  rest = StripLeft(rest);
  if (!TakeClose(rest, "%}", trim_newline)) return false;
  text = rest;
  return true;
}

class Lexer {
 public:
  explicit Lexer(absl::string_view source) : source_(source), rest_(source), counted_(source) {}

  std::vector<Token> Run() && {
    while (!rest_.empty()) {
      size_t open = 0;
      while (open < rest_.size() && !IsOpening(rest_.substr(open, 2))) ++open;
      if (open == rest_.size()) {
        Emit(Token::kText, "", Substring(rest_));
        break;
      }
      const char bracket = rest_[open + 1];
      ReadTextAndOpening(open);
      if (bracket == '#') {
        SkipComment();
      } else if (bracket == '{') {
        ReadTag("{{", "}}");
      } else if (TakeBareTag(rest_, "raw", /*trim_newline=*/false)) {
        ReadRawText();
      } else {
        ReadTag("{%", "%}");
      }
    }
    Emit(Token::kEnd, "");
    return std::move(tokens_);
  }

 private:
  static bool IsOpening(absl::string_view two) { return two == "{{" || two == "{%" || two == "{#"; }

  int Line() {
    const size_t num_new = counted_.size() - rest_.size();
    line_ += static_cast<int>(std::count(counted_.begin(), counted_.begin() + num_new, '\n'));
    counted_ = rest_;
    return line_;
  }

  void Emit(Token::Kind kind, absl::string_view spelling, Value value = {}) {
    tokens_.push_back({kind, Line(), std::string(spelling), std::move(value)});
  }

  absl::string_view Take(size_t size) {
    const absl::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // The opening of a tag, at offset `open`, decides how much white space the text before it keeps.
  void ReadTextAndOpening(size_t open) {
    const bool starts_line = rest_.size() == source_.size() || *(rest_.data() - 1) == '\n';
    absl::string_view text = Take(open);
    const bool is_print = Take(2) == "{{";
    const char sign = TakeSign(rest_);
    if (sign == '-') {
      text = StripRight(text);
    } else if (sign == '\0' && !is_print) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && StripLeft(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) Emit(Token::kText, "", Substring(text));
  }

  void SkipComment() {
    const int line = Line();
    while (!TakeClose(rest_, "#}", /*trim_newline=*/true)) {
      if (Take(1).empty()) FailAt(line, "this comment has no '#}'");
    }
  }

  void ReadRawText() {
    for (size_t open = 0; (open = rest_.find("{%", open)) != kNotFound; open += 2) {
      absl::string_view after = rest_.substr(open + 2);
      TakeSign(after);
      if (TakeBareTag(after, "endraw", /*trim_newline=*/true)) {
        ReadTextAndOpening(open);
        rest_ = after;
        return;
      }
    }
    FailAt(Line(), "this 'raw' has no 'endraw'");
  }

  void ReadTag(absl::string_view open, absl::string_view close) {
    const int line = Line();
    Emit(Token::kSymbol, open);
    int num_open_braces = 0;  // The "}}" of {'a': {'b': 1}} does not close the tag.
    while (true) {
      rest_ = StripLeft(rest_);
      if (rest_.empty()) FailAt(line, "this '", open, "' has no '", close, "'");
      if (num_open_braces == 0 && TakeClose(rest_, close, /*trim_newline=*/close == "%}")) break;
      if (absl::ascii_isdigit(rest_[0])) {
        ReadNumber();
      } else if (rest_[0] == '"' || rest_[0] == '\'') {
        ReadString();
      } else if (!ReadName()) {
        num_open_braces += (rest_[0] == '{') - (rest_[0] == '}');
        ReadSymbol();
      }
    }
    Emit(Token::kSymbol, close);
  }

  bool ReadName() {
    size_t size = 0;
    for (absl::string_view ahead = rest_; !ahead.empty(); size = rest_.size() - ahead.size()) {
      const char32_t c = TakeChar(ahead);
      if (c != '_' && !IsLetter(c) && !IsDigit(c)) break;
    }
    if (size > 0) Emit(Token::kName, Take(size));
    return size > 0;
  }

  void ReadSymbol() {
    for (const absl::string_view pair : {"//", "**", "==", "!=", ">=", "<="}) {
      if (absl::StartsWith(rest_, pair)) return Emit(Token::kSymbol, Take(2));
    }
    if (!absl::StrContains("+-*/%~[](){}<>=.:|,", rest_[0])) {
      FailAt(Line(), "unexpected character '", rest_.substr(0, CharOffset(rest_, 1)), "'");
    }
    Emit(Token::kSymbol, Take(1));
  }

  // Moves `prefix` and the digits after it to `number`, if there are any.
  bool TakeDigits(absl::string_view prefix, std::string& number) {
    if (!absl::StartsWithIgnoreCase(rest_, prefix)) return false;
    const size_t end = std::min(rest_.find_first_not_of("0123456789", prefix.size()), rest_.size());
    if (end == prefix.size()) return false;
    absl::StrAppend(&number, Take(end).substr(prefix == "_" ? 1 : 0));
    return true;
  }

  void ReadNumber() {
    const bool is_subscript = *(rest_.data() - 1) == '.';  // pairs.0.1 holds no float.
    std::string number;
    TakeDigits("", number);
    while (TakeDigits("_", number)) continue;
    const size_t num_whole_digits = number.size();
    if (!is_subscript) {
      TakeDigits(".", number);
      for (const char* exponent : {"e", "e-", "e+"}) {
        if (TakeDigits(exponent, number)) break;
      }
    }
    if (double real; number.size() > num_whole_digits && absl::SimpleAtod(number, &real)) {
      return Emit(Token::kLiteral, "", Float(real));
    }
    uint64_t integer;
    if (!absl::SimpleAtoi(number, &integer))
      FailAt(Line(), "the integer ", number, " is too large");
    Emit(Token::kLiteral, "", Int(integer));
  }

  void ReadString() {
    const int line = Line();
    const absl::string_view quote = Take(1);
    std::string text;
    for (absl::string_view next; (next = Take(1)) != quote;) {
      if (rest_.empty()) FailAt(line, "this string has no closing quote");
      text += next == "\\" ? TakeEscape() : std::string(next);
    }
    Emit(Token::kLiteral, "", String(std::move(text)));
  }

  // What follows a backslash, as in Python.
  std::string TakeEscape() {
    if (const size_t i = absl::string_view("\\'\"abfnrtv").find(rest_[0]); i != kNotFound) {
      Take(1);
      return {"\\'\"\a\b\f\n\r\t\v"[i]};
    }
    if (absl::ConsumePrefix(&rest_, "\n")) return "";
    if (absl::ConsumePrefix(&rest_, "x")) return TakeCodePoint(2, 16);
    if (absl::ConsumePrefix(&rest_, "u")) return TakeCodePoint(4, 16);
    if (absl::ConsumePrefix(&rest_, "U")) return TakeCodePoint(8, 16);
    if (rest_[0] == 'N') FailAt(Line(), "\\N escapes are not supported");
    // Jinja writes other characters as escapes before it decodes, so this backslash escapes theirs.
    if (!absl::ascii_isascii(rest_[0])) return EscapeChar(TakeChar(rest_));
    const size_t num_octal = std::min<size_t>(rest_.substr(0, 3).find_first_not_of("01234567"), 3);
    return num_octal > 0 ? TakeCodePoint(num_octal, 8) : "\\";
  }

  std::string TakeCodePoint(size_t num_digits, int base) {
    const absl::string_view digits = Take(num_digits);
    uint32_t c = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), c, base).ptr;
    if (end != digits.end() || c > 0x10FFFF || (0xD800 <= c && c <= 0xDFFF)) {
      FailAt(Line(), "a string has an escape that is not a character");
    }
    return EncodeChar(c);
  }

  const absl::string_view source_;
  absl::string_view rest_;
  absl::string_view counted_;  // What `rest_` was when `line_` was last brought up to date.
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(absl::string_view source) {
  const std::string unix_source = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  return Lexer(absl::StripSuffix(unix_source, "\n")).Run();
}

}  // namespace lockstep::jinja
