#include "worker/text/jinja/format.h"

#include <algorithm>
#include <cstdlib>

#include <absl/numeric/int128.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = absl::string_view::npos;

// Removes leading digits, at most three of them.
int TakeWidth(absl::string_view& format) {
  int width = 0;
  for (int i = 0; i < 3 && !format.empty() && absl::ascii_isdigit(format[0]); ++i) {
    width = width * 10 + (format[0] - '0');
    format.remove_prefix(1);
  }
  return width;
}

// Prints `value` by the directive that `format` starts with, such as "05.1f", and removes it.
void PrintDirective(absl::string_view& format, const Value& value, TextBuilder& out) {
  const bool left = absl::ConsumePrefix(&format, "-");
  const bool zeros = absl::ConsumePrefix(&format, "0") && !left;
  const int width = TakeWidth(format) * (left ? -1 : 1);
  const int precision = absl::ConsumePrefix(&format, ".") ? TakeWidth(format) : -1;
  if (absl::ConsumePrefix(&format, "f")) {
    const double number = value.number();
    Spend(std::abs(width) + std::abs(precision));
    out << (zeros ? absl::StrFormat("%0*.*f", width, precision, number)
                  : absl::StrFormat("%*.*f", width, precision, number));
  } else if (absl::ConsumePrefix(&format, "d")) {
    const absl::int128 number = Truncate(value);
    out << (zeros ? absl::StrFormat("%0*.*d", width, precision, number)
                  : absl::StrFormat("%*.*d", width, precision, number));
  } else {
    const bool repr = absl::ConsumePrefix(&format, "r");
    if (!repr && !absl::ConsumePrefix(&format, "s")) Fail("% supports only %s, %r, %d and %f");
    TextBuilder builder;
    (repr ? PrintRepr : Print)(value, builder);
    std::string text = builder.Take();
    if (precision >= 0) text.resize(CharOffset(text, precision));
    const std::string padding(std::max<int64_t>(std::abs(width) - CountChars(text), 0), ' ');
    out << (left ? "" : padding) << text << (left ? padding : "");
  }
}

}  // namespace

Value FormatPercent(absl::string_view format, const Value& operand) {
  const Value values = operand.is(Kind::kTuple) ? operand : List({operand});
  TextBuilder out;
  auto next = values.begin();
  for (size_t at; (at = format.find('%')) != kNotFound;) {
    out << format.substr(0, at);
    format.remove_prefix(at + 1);
    if (absl::ConsumePrefix(&format, "%")) {
      out << "%";
    } else {
      if (next == values.end()) Fail("too few values for the format string");
      PrintDirective(format, *next++, out);
    }
  }
  if (next != values.end()) Fail("too many values for the format string");
  return String((out << format).Take());
}

Value FormatBraces(absl::string_view format, const Arguments& arguments) {
  const Value named = Dict(arguments.named);
  TextBuilder out;
  size_t num_unnumbered = 0;
  for (size_t at; (at = format.find_first_of("{}")) != kNotFound;) {
    out << format.substr(0, at);
    const absl::string_view brace = format.substr(at, 1);
    format.remove_prefix(at + 1);
    if (absl::ConsumePrefix(&format, brace)) {
      out << brace;
      continue;
    }
    const size_t end = format.find('}');
    if (brace == "}" || end == kNotFound) Fail("unmatched '", brace, "' in a format string");
    const absl::string_view field = format.substr(0, end);
    format.remove_prefix(end + 1);
    const Value* value = named.Lookup(Substring(field));
    size_t index = field.empty() ? num_unnumbered++ : 0;
    if ((field.empty() || absl::SimpleAtoi(field, &index)) && index < arguments.positional.size()) {
      value = &arguments.positional[index];
    }
    if (value == nullptr) Fail("format has no argument for {", field, "}");
    Print(*value, out);
  }
  return String((out << format).Take());
}

}  // namespace lockstep::jinja
