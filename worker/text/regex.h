#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

struct pcre2_real_code_8;

namespace lockstep {

// A pattern of tokenizer.json, compiled to machine code. Immutable: any thread may call it.
class Regex {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  // `pattern` is in Oniguruma's syntax. What PCRE2 would read differently is refused, and so is a
  // pattern that can match the empty string.
  static absl::StatusOr<Regex> Compile(absl::string_view pattern);

  // Matches exactly `text`, which is not empty.
  static absl::StatusOr<Regex> Literal(absl::string_view text);

  // The first match at or after `start` in valid UTF-8; without one, the empty match at the end.
  // Fails only if the pattern backtracks without bound.
  absl::StatusOr<Match> Find(absl::string_view text, size_t start) const;

 private:
  struct Free {
    void operator()(pcre2_real_code_8* code) const;
  };

  static absl::StatusOr<Regex> Build(absl::string_view pattern, uint32_t options);

  std::unique_ptr<pcre2_real_code_8, Free> code_;
  bool is_jitted_ = false;  // Some systems forbid executable memory.
};

}  // namespace lockstep
