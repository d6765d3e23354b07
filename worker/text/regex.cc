#include "worker/text/regex.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

// What one thread needs to match.
struct Scratch {
  Scratch() { pcre2_jit_stack_assign(context, nullptr, stack); }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    pcre2_match_data_free(data);
    pcre2_match_context_free(context);
    pcre2_jit_stack_free(stack);
  }

  // A repeated group pushes a frame per repeat. The upper size is only address space until then.
  pcre2_jit_stack* stack = pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);
  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
};

std::string ErrorText(int code) {
  std::array<char, 256> text{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

absl::Status Unsupported(absl::string_view construct) {
  return absl::UnimplementedError(absl::StrCat("the construct ", construct, " is not supported"));
}

// Translates the escape at the start of `rest`, and removes it.
absl::StatusOr<absl::string_view> TranslateEscape(absl::string_view& rest) {
  const bool is_property = absl::StartsWithIgnoreCase(rest, "\\p{");
  const absl::string_view escape = rest.substr(0, is_property ? rest.find('}') + 1 : 2);
  if (escape.size() < 2) return InvalidArgument("the pattern ends inside an escape");
  rest.remove_prefix(escape.size());
  // PCRE2's own \s also takes U+180E.
  if (escape == "\\s") return "\\p{White_Space}";
  if (escape == "\\S") return "\\P{White_Space}";
  // The two agree on general categories, such as \p{Lu}, but not on scripts, \w, \b or \h.
  const bool agreed =
      is_property ? escape.size() <= sizeof("\\p{Lu}") - 1
                  : !absl::ascii_isalnum(escape[1]) || absl::StrContains("dDfnrtx", escape[1]);
  if (!agreed) return Unsupported(Quoted(escape));
  return escape;
}

absl::StatusOr<std::string> TranslateFromOniguruma(absl::string_view rest) {
  std::string translated;
  // Nested classes and their intersection; {,n}, a repeated interval and Ruby's "dot matches all".
  const std::initializer_list<absl::string_view> differs_in_class = {"[", "&&"};
  const std::initializer_list<absl::string_view> differs = {"{,", "}+", "(?m"};
  bool in_class = false;
  while (!rest.empty()) {
    if (rest[0] == '\\') {
      ASSIGN_OR_RETURN(const absl::string_view escape, TranslateEscape(rest));
      absl::StrAppend(&translated, escape);
      continue;
    }
    for (const absl::string_view construct : in_class ? differs_in_class : differs) {
      if (absl::StartsWith(rest, construct)) {
        return Unsupported(absl::StrCat(construct, in_class ? " inside a class" : ""));
      }
    }
    in_class = in_class ? rest[0] != ']' : rest[0] == '[';
    translated += rest[0];
    rest.remove_prefix(1);
  }
  return translated;
}

}  // namespace

void Regex::Free::operator()(pcre2_code* code) const { pcre2_code_free(code); }

absl::StatusOr<Regex> Regex::Compile(absl::string_view pattern) {
  ASSIGN_OR_RETURN(const std::string translated, TranslateFromOniguruma(pattern));
  return Build(translated, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_ALT_CIRCUMFLEX);
}

absl::StatusOr<Regex> Regex::Literal(absl::string_view text) { return Build(text, PCRE2_LITERAL); }

absl::StatusOr<Regex> Regex::Build(absl::string_view pattern, uint32_t options) {
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  Regex regex;
  regex.code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                  PCRE2_UTF | options, &error, &error_offset, nullptr));
  if (!regex.code_) return InvalidArgument("bad pattern: ", ErrorText(error));
  uint32_t matches_empty = 0;
  pcre2_pattern_info(regex.code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty) {
    return absl::UnimplementedError("a pattern that can match empty text is not supported");
  }
  regex.is_jitted_ = pcre2_jit_compile(regex.code_.get(), PCRE2_JIT_COMPLETE) == 0;
  return regex;
}

absl::StatusOr<Regex::Match> Regex::Find(absl::string_view text, size_t start) const {
  thread_local const Scratch scratch;
  // Real patterns backtrack over a whole run of spaces, so the default limit grows with the text.
  pcre2_set_match_limit(scratch.context,
                        std::min<size_t>(10'000'000 + 16 * text.size(), UINT32_MAX));
  const int result = (is_jitted_ ? pcre2_jit_match : pcre2_match)(
      code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
      PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, scratch.data, scratch.context);
  if (result == PCRE2_ERROR_NOMATCH) return Match{text.size(), text.size()};
  if (result < 0) {
    return InvalidArgument("the tokenizer's pattern cannot split the text: ", ErrorText(result));
  }
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(scratch.data);
  return Match{offsets[0], offsets[1]};
}

}  // namespace lockstep
