// Values as text. What Python would print as an address (a generator, a function) is an error.
#pragma once

#include <optional>
#include <string>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// Python's `str`, under which undefined is empty. ToString leaves Markup as it is.
void Print(const Value& value, TextBuilder& out);
Value ToString(const Value& value);

// Python's `repr`.
void PrintRepr(const Value& value, TextBuilder& out);

// As Markup, with HTML's special characters escaped unless it was Markup already.
Value EscapeHtml(const Value& value);

// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

Value ToJson(const Value& value, const JsonStyle& style);

// Python's `format % operand`, for %s, %r, %d, %f and %%.
Value FormatPercent(absl::string_view format, const Value& operand);

// Python's `format.format(...)`, for {}, {0} and {name}.
Value FormatBraces(absl::string_view format, const Arguments& arguments);

}  // namespace lockstep::jinja
