#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

struct Token {
  enum Kind : uint8_t {
    kText,     // Between tags.
    kSymbol,   // An operator, a bracket, or one of {{ }} {% %}.
    kName,     // Keywords too: Jinja reserves none.
    kLiteral,  // A string or a number.
    kEnd,
  };

  Kind kind;
  int line;
  std::string spelling;  // Of a symbol or a name.
  Value value;           // Of text or a literal.
};

// Applies the white space rules, with trim_blocks and lstrip_blocks on, and drops comments. The
// last token is kEnd.
std::vector<Token> Tokenize(absl::string_view source);

}  // namespace lockstep::jinja
