#include "worker/text/jinja/to_json.h"

#include <cmath>
#include <functional>
#include <vector>

#include <absl/strings/str_cat.h>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/print.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = absl::string_view::npos;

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

}  // namespace

Value ToJson(const Value& value, const JsonStyle& style) {
  TextBuilder out;
  JsonPrinter(style, out).Write(value);
  return String(out.Take());
}

}  // namespace lockstep::jinja
