// Jinja's filters, with the `tojson` of transformers.
#include <cmath>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/to_json.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

// Text

Value Trim(const Value& subject, const Arguments& arguments) {
  return CallMethod(ToString(subject), "strip", arguments);
}

Value Replace(const Value& subject, const Arguments& arguments) {
  const auto [from, to, count] = arguments.Bind({{"old"}, {"new"}, {"count", None()}});
  return CallMethod(String(ToString(subject).text()), "replace",
                    {{ToString(from), ToString(to), count.is(Kind::kNone) ? Int(-1) : count}});
}

template <std::string (*kConvert)(absl::string_view)>
Value ChangeCase(const Value& subject) {
  const Value text = ToString(subject);
  return String(kConvert(text.text()), text.kind());
}

// Unlike Python's str.title, it starts a word only after a space, a hyphen or an opening bracket.
Value Title(const Value& subject) {
  const Value text = ToString(subject);
  std::string title;
  absl::string_view word = text.text();
  for (absl::string_view rest = word; !rest.empty();) {
    const char32_t c = TakeChar(rest);
    const bool ends_word = IsSpace(c) || std::u32string_view(U"-({[<").find(c) != std::string::npos;
    if (!ends_word && !rest.empty()) continue;
    word.remove_suffix(rest.size());
    const size_t initial_bytes = CharOffset(word, 1);
    title += ToUpper(word.substr(0, initial_bytes)) + ToLower(word.substr(initial_bytes));
    word = rest;
  }
  return String(std::move(title));
}

// An indentation is a string or a number of spaces.
std::string Indentation(const Value& width) {
  return (width.is_string() ? width : Apply(Operator::kMultiply, String(" "), width)).text();
}

Value Indent(const Value& subject, const Arguments& arguments) {
  const auto [width, first, blank] =
      arguments.Bind({{"width", Int(4)}, {"first", Bool(false)}, {"blank", Bool(false)}});
  const std::string indentation = Indentation(width);
  const std::string text = subject.text() + "\n";
  absl::string_view rest = text;
  TextBuilder out;
  out << (IsTrue(first) ? indentation : "") << TakeLine(rest);
  while (!rest.empty()) {
    const absl::string_view line = TakeLine(rest);
    out << "\n" << (IsTrue(blank) || !line.empty() ? indentation : "") << line;
  }
  return String(out.Take(), subject.kind());
}

Value Format(const Value& subject, const Arguments& arguments) {
  if (!arguments.named.empty()) Fail("the format filter takes no named arguments");
  return Apply(Operator::kModulo, ToString(subject), List(arguments.positional, Kind::kTuple));
}

Value Safe(const Value& subject) { return String(ToString(subject).text(), Kind::kMarkup); }

Value DumpJson(const Value& subject, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.Bind({{"ensure_ascii", Bool(false)},
                      {"indent", None()},
                      {"separators", None()},
                      {"sort_keys", Bool(false)}});
  JsonStyle style{.ensure_ascii = IsTrue(ensure_ascii), .sort_keys = IsTrue(sort_keys)};
  if (!indent.is(Kind::kNone)) {
    style.indent = Indentation(indent);
    style.item_separator = ",";
  }
  if (!separators.is(Kind::kNone)) {
    const Value pair = Iterate(separators);
    if (Length(pair) != 2) Fail("tojson takes two separators, not ", Length(pair));
    style.item_separator = pair.items()[0].text();
    style.key_separator = pair.items()[1].text();
  }
  SpendOnBytes(style.indent.value_or("").size() + style.item_separator.size() +
               style.key_separator.size());
  return ToJson(subject, style);
}

// Numbers

std::optional<double> ParseFloat(const Value& subject) {
  if (subject.is_number() || subject.is(Kind::kUndefined)) return subject.number();
  if (!subject.is_string()) return std::nullopt;
  Spend(subject.text().size());
  const bool is_hex = subject.text().find_first_of("xX") != std::string::npos;
  double number;
  if (is_hex || !absl::SimpleAtod(subject.text(), &number)) return std::nullopt;
  return number;
}

Value ToFloat(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({{"default", Float(0)}});
  const std::optional<double> number = ParseFloat(subject);
  return number ? Float(*number) : fallback;
}

Value ToInt(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({{"default", Int(0)}});
  const std::optional<double> number = ParseFloat(subject);
  if (!number || !std::isfinite(*number)) return fallback;
  if (int64_t exact; subject.is_string() && absl::SimpleAtoi(subject.text(), &exact)) {
    return Int(exact);
  }
  return Int(Truncate(subject.is_string() ? Float(*number) : subject));
}

Value Abs(const Value& subject) {
  if (subject.is_integer()) return Int(std::max(subject.integer(), -subject.integer()));
  return Float(std::abs(subject.number()));
}

Value Round(const Value& subject, const Arguments& arguments) {
  const auto [precision, method] =
      arguments.Bind({{"precision", Int(0)}, {"method", String("common")}});
  if (precision.index() < 0 || precision.index() > 17) Fail("round takes a precision of 0 to 17");
  const auto digits = static_cast<int>(precision.index());
  if (method.text() == "common") {
    if (subject.is_integer()) return Int(subject.integer());
    // Through decimal, which rounds the exact value as Python does.
    return ToFloat(String(absl::StrFormat("%.*f", digits, subject.number())), {});
  }
  if (method.text() != "ceil" && method.text() != "floor") Fail("round knows no such method");
  const double scale = std::pow(10, digits);
  const double scaled = subject.number() * scale;
  const double whole = method.text() == "ceil" ? std::ceil(scaled) : std::floor(scaled);
  return Float(whole == 0 ? 0 : whole / scale);
}

// Collections

// Follows a path such as "function.name" or "content.0". None is the item itself.
Value Follow(Value item, const Value& path, const Value& fallback = None()) {
  const auto descend = [&](const Value& key) {
    item = GetItem(item, key);
    if (item.is(Kind::kUndefined) && !fallback.is(Kind::kNone)) item = fallback;
  };
  if (path.is_string()) {
    for (const absl::string_view part : absl::StrSplit(path.text(), '.')) {
      const Value name = Substring(part);
      uint64_t index;
      descend(absl::SimpleAtoi(part, &index) ? Int(index) : name);
    }
  } else if (!path.is(Kind::kNone)) {
    descend(path);
  }
  return item;
}

Values SortKeys(const Value& list, const Value& path, const Value& case_sensitive) {
  Values keys;
  for (const Value& item : list) {
    Spend(1);
    const Value key = Follow(item, path);
    keys.push_back(key.is_string() && !IsTrue(case_sensitive) ? String(ToLower(key.text())) : key);
  }
  return keys;
}

Value Sorted(const Value& list, const Values& keys, const Value& reverse) {
  Values sorted;
  for (const size_t i : SortedOrder(keys, IsTrue(reverse))) sorted.push_back(list.items()[i]);
  return List(std::move(sorted));
}

Value Sort(const Value& subject, const Arguments& arguments) {
  const auto [reverse, case_sensitive, attribute] = arguments.Bind(
      {{"reverse", Bool(false)}, {"case_sensitive", Bool(false)}, {"attribute", None()}});
  const Value list = Iterate(subject);
  const Value paths =
      attribute.is_string() ? CallMethod(attribute, "split", {{String(",")}}) : List({attribute});
  Values keys(Length(list), List({}));
  for (const Value& path : paths) {
    const Values parts = SortKeys(list, path, case_sensitive);
    for (size_t i = 0; i < keys.size(); ++i) {
      keys[i] = Apply(Operator::kAdd, keys[i], List({parts[i]}));
    }
  }
  return Sorted(list, keys, reverse);
}

Value DictSort(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.Bind(
      {{"case_sensitive", Bool(false)}, {"by", String("key")}, {"reverse", Bool(false)}});
  if (by.text() != "key" && by.text() != "value") Fail("dictsort sorts by 'key' or by 'value'");
  const Value pairs = CallMethod(subject, "items", {});
  return Sorted(pairs, SortKeys(pairs, Int(by.text() == "key" ? 0 : 1), case_sensitive), reverse);
}

Value Unique(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, attribute] =
      arguments.Bind({{"case_sensitive", Bool(false)}, {"attribute", None()}});
  const Value list = Iterate(subject);
  const Values keys = SortKeys(list, attribute, case_sensitive);
  Entries seen;
  Values unique;
  for (size_t i = 0; i < keys.size(); ++i) {
    Put(seen, keys[i], None());
    if (seen.size() > unique.size()) unique.push_back(list.items()[i]);
  }
  return List(std::move(unique), Kind::kGenerator);
}

template <bool kLargest>
Value Extreme(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, attribute] =
      arguments.Bind({{"case_sensitive", Bool(false)}, {"attribute", None()}});
  const Value list = Iterate(subject);
  if (!IsTrue(list)) return {};
  return list.items()[SortedOrder(SortKeys(list, attribute, case_sensitive), kLargest)[0]];
}

Value Sum(const Value& subject, const Arguments& arguments) {
  auto [attribute, sum] = arguments.Bind({{"attribute", None()}, {"start", Int(0)}});
  for (const Value& item : Iterate(subject)) {
    sum = Apply(Operator::kAdd, sum, Follow(item, attribute));
  }
  return sum;
}

Value Join(const Value& subject, const Arguments& arguments) {
  const auto [between, attribute] = arguments.Bind({{"d", String("")}, {"attribute", None()}});
  TextBuilder out;
  Value separator = String("");
  for (const Value& item : Iterate(subject)) {
    Print(Follow(item, attribute), out << std::exchange(separator, ToString(between)).text());
  }
  return String(out.Take());
}

// The arguments that follow the name of a filter or test, at `name_index`.
Arguments Forwarded(const Arguments& arguments, size_t name_index) {
  const Values& positional = arguments.positional;
  Spend(positional.size() + arguments.named.size());
  return {{positional.begin() + name_index + 1, positional.end()}, arguments.named};
}

Value Map(const Value& subject, const Arguments& arguments) {
  if (!IsTrue(subject)) return List({}, Kind::kGenerator);
  Values results;
  if (arguments.positional.empty()) {
    const auto [attribute, fallback] = arguments.Bind({{"attribute"}, {"default", None()}});
    for (const Value& item : Iterate(subject)) results.push_back(Follow(item, attribute, fallback));
  } else {
    const Builtin filter = FindFilter(arguments.positional[0].text());
    const Arguments rest = Forwarded(arguments, 0);
    for (const Value& item : Iterate(subject)) results.push_back(filter(item, rest));
  }
  return List(std::move(results), Kind::kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value Select(const Value& subject, const Arguments& arguments) {
  if (!IsTrue(subject)) return List({}, Kind::kGenerator);
  const Values& positional = arguments.positional;
  if (kByAttribute && positional.empty()) Fail("missing the name of an attribute");
  const Value path = kByAttribute ? positional[0] : None();
  const size_t name_index = kByAttribute ? 1 : 0;
  const bool has_test = positional.size() > name_index;
  const Builtin test = has_test ? FindTest(positional[name_index].text()) : nullptr;
  const Arguments rest = has_test ? Forwarded(arguments, name_index) : Arguments();
  Values kept;
  for (const Value& item : Iterate(subject)) {
    Spend(1);
    const Value tested = Follow(item, path);
    if (IsTrue(has_test ? test(tested, rest) : tested) == kKeep) kept.push_back(item);
  }
  return List(std::move(kept), Kind::kGenerator);
}

Value Items(const Value& subject) {
  if (subject.is(Kind::kUndefined)) return List({}, Kind::kGenerator);
  return List(CallMethod(subject, "items", {}).items(), Kind::kGenerator);
}

Value Reverse(const Value& subject) {
  if (subject.is_string()) return Slice(subject, None(), None(), Int(-1));
  const Value reversed = Slice(Iterate(subject), None(), None(), Int(-1));
  return subject.is(Kind::kGenerator) ? reversed : List(reversed.items(), Kind::kGenerator);
}

Value First(const Value& subject) { return GetItem(Iterate(subject, 1), Int(0)); }

Value Last(const Value& subject) {
  if (subject.is(Kind::kGenerator)) subject.FailExpecting("a list");
  return GetItem(subject.is_string() ? subject : Iterate(subject), Int(-1));
}

Value ToList(const Value& subject) { return Iterate(subject); }

Value Count(const Value& subject) { return Int(Length(subject)); }

Value Default(const Value& subject, const Arguments& arguments) {
  const auto [fallback, if_false] =
      arguments.Bind({{"default_value", String("")}, {"boolean", Bool(false)}});
  return subject.is(Kind::kUndefined) || (IsTrue(if_false) && !IsTrue(subject)) ? fallback
                                                                                : subject;
}

template <Value (*kFilter)(const Value&)>
Value NoArguments(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return kFilter(subject);
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", NoArguments<Abs>},
    {"capitalize", NoArguments<ChangeCase<Capitalize>>},
    {"count", NoArguments<Count>},
    {"d", Default},
    {"default", Default},
    {"dictsort", DictSort},
    {"e", NoArguments<EscapeHtml>},
    {"escape", NoArguments<EscapeHtml>},
    {"first", NoArguments<First>},
    {"float", ToFloat},
    {"format", Format},
    {"indent", Indent},
    {"int", ToInt},
    {"items", NoArguments<Items>},
    {"join", Join},
    {"last", NoArguments<Last>},
    {"length", NoArguments<Count>},
    {"list", NoArguments<ToList>},
    {"lower", NoArguments<ChangeCase<ToLower>>},
    {"map", Map},
    {"max", Extreme<true>},
    {"min", Extreme<false>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"replace", Replace},
    {"reverse", NoArguments<Reverse>},
    {"round", Round},
    {"safe", NoArguments<Safe>},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"string", NoArguments<ToString>},
    {"sum", Sum},
    {"title", NoArguments<Title>},
    {"tojson", DumpJson},
    {"trim", Trim},
    {"unique", Unique},
    {"upper", NoArguments<ChangeCase<ToUpper>>},
};

}  // namespace

Builtin FindFilter(absl::string_view name) {
  for (const NamedBuiltin& filter : kFilters) {
    if (filter.name == name) return filter.function;
  }
  Fail("unknown filter '", name, "'");
}

}  // namespace lockstep::jinja
