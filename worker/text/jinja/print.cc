#include "worker/text/jinja/print.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <absl/numeric/int128.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include "worker/text/jinja/error.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = absl::string_view::npos;

// The fewest digits that read back as `number`.
std::string FloatRepr(double number) {
  if (std::isnan(number)) return "nan";
  const bool fixed = number == 0 || (1e-4 <= std::abs(number) && std::abs(number) < 1e16);
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::array<char, 32> buffer;
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number, format).ptr);
  if (fixed && text.find('.') == kNotFound) text += ".0";
  return text;
}

// Copies `text`, with each character replaced by `escape` of it, unless that is empty.
void PrintEscaped(absl::string_view text, const std::function<std::string(char32_t)>& escape,
                  TextBuilder& out) {
  absl::string_view rest = text;
  while (!rest.empty()) {
    const size_t num_plain = text.size() - rest.size();
    if (const std::string escaped = escape(TakeChar(rest)); !escaped.empty()) {
      out << text.substr(0, num_plain) << escaped;
      text = rest;
    }
  }
  out << text;
}

void PrintStringRepr(absl::string_view text, TextBuilder& out) {
  const char* quote = text.find('\'') != kNotFound && text.find('"') == kNotFound ? "\"" : "'";
  const auto escape = [&](char32_t c) -> std::string {
    if (c == '\\' || c == static_cast<char32_t>(*quote)) return {'\\', static_cast<char>(c)};
    if (const size_t i = std::u32string_view(U"\n\r\t").find(c); i != kNotFound) {
      return {'\\', "nrt"[i]};
    }
    return IsPrintable(c) ? "" : EscapeChar(c);
  };
  PrintEscaped(text, escape, out << quote);
  out << quote;
}

void PrintItems(const Value& list, TextBuilder& out) {
  const char* separator = "";
  for (const Value& item : list) PrintRepr(item, out << std::exchange(separator, ", "));
}

class JsonPrinter {
 public:
  JsonPrinter(const JsonStyle& style, TextBuilder& out) : style_(style), out_(out) {}

  void Write(const Value& value) {
    if (value.is_string()) {
      WriteString(value.text());
    } else if (value.is(Kind::kList) || value.is(Kind::kTuple)) {
      WriteGroup("[", "]", Length(value), [&](size_t i) { Write(value.items()[i]); });
    } else if (value.is(Kind::kDict)) {
      WriteDict(value);
    } else {
      out_ << Scalar(value);
    }
  }

 private:
  static std::string Scalar(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return IsTrue(value) ? "true" : "false";
    if (!value.is_number()) value.FailExpecting("something that JSON can hold");
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return ToString(value).text();
  }

  void WriteString(absl::string_view text) {
    const auto unit = [](char32_t c) { return absl::StrCat("\\u", absl::Hex(c, absl::kZeroPad4)); };
    const auto escape = [&](char32_t c) -> std::string {
      if (const size_t i = std::u32string_view(U"\"\\\n\r\t\b\f").find(c); i != kNotFound) {
        return {'\\', "\"\\nrtbf"[i]};
      }
      if (c >= ' ' && (c <= '~' || !style_.ensure_ascii)) return "";
      if (c <= 0xFFFF) return unit(c);
      return unit(0xD800 + ((c - 0x10000) >> 10)) + unit(0xDC00 + (c & 0x3FF));
    };
    PrintEscaped(text, escape, out_ << "\"");
    out_ << "\"";
  }

  void WriteDict(const Value& dict) {
    const Values keys = Iterate(dict).items();
    const std::vector<size_t> order = style_.sort_keys ? SortedOrder(keys) : std::vector<size_t>();
    WriteGroup("{", "}", keys.size(), [&](size_t i) {
      const auto& [key, value] = dict.entries()[style_.sort_keys ? order[i] : i];
      WriteString(key.is_string() ? key.text() : Scalar(key));
      out_ << style_.key_separator;
      Write(value);
    });
  }

  void WriteGroup(const char* open, const char* close, size_t size,
                  const std::function<void(size_t)>& write_item) {
    out_ << open;
    ++level_;
    for (size_t i = 0; i < size; ++i) {
      if (i > 0) out_ << style_.item_separator;
      BreakLine();
      write_item(i);
    }
    --level_;
    if (size > 0) BreakLine();
    out_ << close;
  }

  void BreakLine() {
    if (!style_.indent) return;
    out_ << "\n";
    for (int i = 0; i < level_; ++i) out_ << *style_.indent;
  }

  const JsonStyle& style_;
  TextBuilder& out_;
  int level_ = 0;
};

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

void Print(const Value& value, TextBuilder& out) {
  if (value.is_string()) {
    out << value.text();
  } else if (!value.is(Kind::kUndefined)) {
    PrintRepr(value, out);
  }
}

Value ToString(const Value& value) {
  if (value.is_string()) return value;
  TextBuilder out;
  Print(value, out);
  return String(out.Take());
}

void PrintRepr(const Value& value, TextBuilder& out) {
  switch (value.kind()) {
    case Kind::kUndefined:
      out << "Undefined";
      break;
    case Kind::kNone:
      out << "None";
      break;
    case Kind::kBool:
      out << (IsTrue(value) ? "True" : "False");
      break;
    case Kind::kInt:
      out << absl::StrFormat("%d", absl::int128(value.integer()));
      break;
    case Kind::kFloat:
      out << FloatRepr(value.number());
      break;
    case Kind::kString:
      PrintStringRepr(value.text(), out);
      break;
    case Kind::kMarkup:
      PrintStringRepr(value.text(), out << "Markup(");
      out << ")";
      break;
    case Kind::kList:
      PrintItems(value, out << "[");
      out << "]";
      break;
    case Kind::kTuple:
      PrintItems(value, out << "(");
      out << (Length(value) == 1 ? ",)" : ")");
      break;
    case Kind::kDictKeys:
    case Kind::kDictValues:
    case Kind::kDictItems:
      PrintItems(value, out << value.type_name() << "([");
      out << "])";
      break;
    case Kind::kDict: {
      out << "{";
      const char* separator = "";
      for (const auto& [key, item] : value.entries()) {
        PrintRepr(key, out << std::exchange(separator, ", "));
        PrintRepr(item, out << ": ");
      }
      out << "}";
      break;
    }
    default:
      value.FailExpecting("something to print");
  }
}

Value EscapeHtml(const Value& value) {
  if (value.is(Kind::kMarkup)) return value;
  const auto escape = [](char32_t c) -> std::string {
    constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    const size_t i = std::u32string_view(U"&<>'\"").find(c);
    return i == kNotFound ? "" : kEntities[i];
  };
  TextBuilder out;
  PrintEscaped(ToString(value).text(), escape, out);
  return String(out.Take(), Kind::kMarkup);
}

Value ToJson(const Value& value, const JsonStyle& style) {
  TextBuilder out;
  JsonPrinter(style, out).Write(value);
  return String(out.Take());
}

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
