#include "worker/text/jinja/print.h"

#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include <absl/numeric/int128.h>
#include <absl/strings/str_format.h>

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

}  // namespace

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

}  // namespace lockstep::jinja
