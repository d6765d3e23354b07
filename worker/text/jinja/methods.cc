// The methods of Python's strings, dicts and lists.
#include <algorithm>

#include <absl/strings/match.h>
#include <absl/types/span.h>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/format.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = absl::string_view::npos;

// A piece of `whole`, which is Markup if that is.
Value PieceOf(const Value& whole, absl::string_view piece) {
  return String(std::string(piece), whole.kind());
}

// Markup would escape the arguments of replace, join and format, which no chat template wants.
const std::string& PlainText(const Value& self) {
  if (!self.is(Kind::kString)) self.FailExpecting("a plain string");
  return self.text();
}

template <bool kLeft, bool kRight>
Value Strip(const Value& self, const Arguments& arguments) {
  const auto [chars] = arguments.Bind({{"chars", None()}});
  const std::string* set = chars.is(Kind::kNone) ? nullptr : &chars.text();
  absl::string_view text = self.text();
  if (kLeft) text = StripLeft(text, set);
  if (kRight) text = StripRight(text, set);
  return PieceOf(self, text);
}

template <std::string (*kConvert)(absl::string_view)>
Value ChangeCase(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return String(kConvert(self.text()), self.kind());
}

// Capitalizes each run of letters that have case.
std::string ToTitle(absl::string_view text) {
  std::string title;
  for (absl::string_view rest = text; !rest.empty();) {
    const char32_t c = TakeChar(rest);
    if (!rest.empty() && (IsLower(c) || IsUpper(c))) continue;
    title += Capitalize(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return title;
}

template <bool (*kHas)(absl::string_view, absl::string_view)>
Value HasAffix(const Value& self, const Arguments& arguments) {
  const auto [affixes] = arguments.Bind({{"affix"}});
  for (const Value& affix : affixes.is(Kind::kTuple) ? affixes : List({affixes})) {
    SpendOnBytes(affix.text().size());
    if (kHas(self.text(), affix.text())) return Bool(true);
  }
  return Bool(false);
}

Value RemovePrefix(const Value& self, const Arguments& arguments) {
  const auto [prefix] = arguments.Bind({{"prefix"}});
  const absl::string_view text = self.text();
  return PieceOf(self,
                 text.substr(absl::StartsWith(text, prefix.text()) ? prefix.text().size() : 0));
}

Value RemoveSuffix(const Value& self, const Arguments& arguments) {
  const auto [suffix] = arguments.Bind({{"suffix"}});
  absl::string_view text = self.text();
  if (absl::EndsWith(text, suffix.text())) text.remove_suffix(suffix.text().size());
  return PieceOf(self, text);
}

Value SplitOnSpace(const Value& self, int64_t max_splits) {
  Values pieces;
  for (absl::string_view text = self.text(); !(text = StripLeft(text)).empty();) {
    size_t length = max_splits-- == 0 ? text.size() : 0;
    for (absl::string_view rest = text.substr(length); !rest.empty() && !IsSpace(TakeChar(rest));) {
      length = text.size() - rest.size();
    }
    pieces.push_back(PieceOf(self, text.substr(0, length)));
    text.remove_prefix(length);
  }
  return List(std::move(pieces));
}

Value Split(const Value& self, const Arguments& arguments) {
  const auto [separator, max_splits] = arguments.Bind({{"sep", None()}, {"maxsplit", Int(-1)}});
  int64_t splits_left = max_splits.index();
  if (separator.is(Kind::kNone)) return SplitOnSpace(self, splits_left);
  if (separator.text().empty()) Fail("cannot split on an empty separator");
  Values pieces;
  absl::string_view text = self.text();
  for (size_t at; splits_left-- != 0 && (at = Find(text, separator.text())) != kNotFound;) {
    pieces.push_back(PieceOf(self, text.substr(0, at)));
    text.remove_prefix(at + separator.text().size());
  }
  pieces.push_back(PieceOf(self, text));
  return List(std::move(pieces));
}

Value Reversed(const Value& text) {
  std::string reversed(text.text().size(), '\0');
  for (absl::string_view rest = text.text(); !rest.empty();) {
    const std::string character = EncodeChar(TakeChar(rest));
    character.copy(&reversed[rest.size()], character.size());
  }
  return String(std::move(reversed), text.kind());
}

Value SplitFromRight(const Value& self, const Arguments& arguments) {
  const auto [separator, max_splits] = arguments.Bind({{"sep", None()}, {"maxsplit", Int(-1)}});
  const Value mirrored = separator.is(Kind::kNone) ? separator : Reversed(separator);
  Values pieces;
  for (const Value& piece : Split(Reversed(self), {{mirrored, max_splits}})) {
    pieces.push_back(Reversed(piece));
  }
  return List({pieces.rbegin(), pieces.rend()});
}

Value SplitLines(const Value& self, const Arguments& arguments) {
  const auto [keep_ends] = arguments.Bind({{"keepends", Bool(false)}});
  Values lines;
  for (absl::string_view rest = self.text(); !rest.empty();) {
    const absl::string_view line = TakeLine(rest);
    const absl::string_view ended(line.data(), rest.data() - line.data());
    lines.push_back(PieceOf(self, IsTrue(keep_ends) ? ended : line));
  }
  return List(std::move(lines));
}

Value Replace(const Value& self, const Arguments& arguments) {
  const auto [from, to, count] = arguments.Bind({{"old"}, {"new"}, {"count", Int(-1)}});
  const std::string& replacement = to.text();
  absl::string_view text = PlainText(self);
  TextBuilder out;
  int64_t num_left = count.index();
  for (size_t at; num_left-- != 0 && (at = Find(text, from.text())) != kNotFound;) {
    out << text.substr(0, at) << replacement;
    text.remove_prefix(at + from.text().size());
    if (from.text().empty()) {  // It matches once before each character, and at the end.
      if (text.empty()) break;
      out << EncodeChar(TakeChar(text));
    }
  }
  return String((out << text).Take());
}

Value FindText(const Value& self, const Arguments& arguments) {
  const auto [part, start] = arguments.Bind({{"sub"}, {"start", Int(0)}});
  const absl::string_view text = self.text();
  const auto size = static_cast<int64_t>(CountChars(text));
  const int64_t first = std::max<int64_t>(start.index() + (start.index() < 0 ? size : 0), 0);
  const size_t at = Find(text, part.text(), CharOffset(text, first));
  return at == kNotFound || first > size ? Int(-1) : Int(CountChars(text.substr(0, at)));
}

Value FindLastText(const Value& self, const Arguments& arguments) {
  const auto [part] = arguments.Bind({{"sub"}});
  const Integer from_end = FindText(Reversed(self), {{Reversed(part)}}).integer();
  return Int(from_end < 0 ? -1 : Length(self) - Length(part) - from_end);
}

template <Builtin kFind>
Value IndexOfText(const Value& self, const Arguments& arguments) {
  Value index = kFind(self, arguments);
  if (index.integer() < 0) Fail("the text is not in the string");
  return index;
}

template <bool kFromRight>
Value Partition(const Value& self, const Arguments& arguments) {
  const auto [separator] = arguments.Bind({{"sep"}});
  const Value middle = PieceOf(self, separator.text());
  const Value sides = (kFromRight ? SplitFromRight : Split)(self, {{middle, Int(1)}});
  if (Length(sides) == 2) return List({sides.items()[0], middle, sides.items()[1]}, Kind::kTuple);
  const Value empty = PieceOf(self, "");
  return List({kFromRight ? empty : self, empty, kFromRight ? self : empty}, Kind::kTuple);
}

Value CountText(const Value& self, const Arguments& arguments) {
  const auto [part] = arguments.Bind({{"sub"}});
  return Int(part.text().empty() ? Length(self) + 1 : Length(Split(self, {{part}})) - 1);
}

Value Join(const Value& self, const Arguments& arguments) {
  const absl::string_view between = PlainText(self);
  TextBuilder out;
  absl::string_view separator;
  for (const Value& item : Iterate(arguments.Bind({{"iterable"}})[0])) {
    out << std::exchange(separator, between) << item.text();
  }
  return String(out.Take());
}

Value Format(const Value& self, const Arguments& arguments) {
  return FormatBraces(PlainText(self), arguments);
}

size_t CountIf(absl::string_view text, bool (*matches)(char32_t)) {
  size_t count = 0;
  while (!text.empty()) count += matches(TakeChar(text));
  return count;
}

template <bool (*kMatches)(char32_t)>
Value IsAll(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return Bool(IsTrue(self) && CountIf(self.text(), kMatches) == Length(self));
}

template <bool (*kWanted)(char32_t), bool (*kUnwanted)(char32_t)>
Value HasCase(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return Bool(CountIf(self.text(), kWanted) > 0 && CountIf(self.text(), kUnwanted) == 0);
}

Value Get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.Bind({{"key"}, {"default", None()}});
  if (key.is(Kind::kList) || key.is(Kind::kDict)) key.FailExpecting("a key");
  const Value* found = self.Lookup(key);
  return found != nullptr ? *found : fallback;
}

template <Kind kKind>
Value View(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  Values items;
  for (const auto& [key, value] : self.entries()) {
    items.push_back(kKind == Kind::kDictItems  ? List({key, value}, Kind::kTuple)
                    : kKind == Kind::kDictKeys ? key
                                               : value);
  }
  return List(std::move(items), kKind);
}

Value Copy(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return self;
}

Value CountItems(const Value& self, const Arguments& arguments) {
  const auto [wanted] = arguments.Bind({{"value"}});
  size_t count = 0;
  for (const Value& item : self) count += Equal(item, wanted);
  return Int(count);
}

Value IndexOfItem(const Value& self, const Arguments& arguments) {
  const auto [wanted] = arguments.Bind({{"value"}});
  for (size_t i = 0; i < Length(self); ++i) {
    if (Equal(self.items()[i], wanted)) return Int(i);
  }
  Fail("the value is not in the list");
}

constexpr NamedBuiltin kStringMethods[] = {
    {"strip", Strip<true, true>},
    {"lstrip", Strip<true, false>},
    {"rstrip", Strip<false, true>},
    {"startswith", HasAffix<absl::StartsWith>},
    {"endswith", HasAffix<absl::EndsWith>},
    {"removeprefix", RemovePrefix},
    {"removesuffix", RemoveSuffix},
    {"split", Split},
    {"rsplit", SplitFromRight},
    {"splitlines", SplitLines},
    {"replace", Replace},
    {"find", FindText},
    {"rfind", FindLastText},
    {"index", IndexOfText<FindText>},
    {"rindex", IndexOfText<FindLastText>},
    {"partition", Partition<false>},
    {"rpartition", Partition<true>},
    {"count", CountText},
    {"join", Join},
    {"format", Format},
    {"lower", ChangeCase<ToLower>},
    {"upper", ChangeCase<ToUpper>},
    {"capitalize", ChangeCase<Capitalize>},
    {"title", ChangeCase<ToTitle>},
    {"isalpha", IsAll<IsLetter>},
    {"isdigit", IsAll<IsDigit>},
    {"isspace", IsAll<IsSpace>},
    {"islower", HasCase<IsLower, IsUpper>},
    {"isupper", HasCase<IsUpper, IsLower>},
};

// The sandbox hides the methods that change a dict, and with them any items of the same names.
constexpr NamedBuiltin kDictMethods[] = {
    {"get", Get},
    {"items", View<Kind::kDictItems>},
    {"keys", View<Kind::kDictKeys>},
    {"values", View<Kind::kDictValues>},
    {"copy", Copy},
    {"clear", nullptr},
    {"pop", nullptr},
    {"popitem", nullptr},
    {"setdefault", nullptr},
    {"update", nullptr},
};

constexpr NamedBuiltin kListMethods[] = {
    {"count", CountItems}, {"index", IndexOfItem}, {"copy", Copy}};

const NamedBuiltin* FindMethod(const Value& subject, absl::string_view name) {
  absl::Span<const NamedBuiltin> methods;
  if (subject.is_string()) methods = kStringMethods;
  if (subject.is(Kind::kDict)) methods = kDictMethods;
  if (subject.is_indexed()) methods = kListMethods;
  for (const NamedBuiltin& method : methods) {
    if (method.name == name) return &method;
  }
  return nullptr;
}

// Calls of these fail in Python too, so a template may have them where it does not go: the sandbox
// forbids changing a list, and no JSON value is a date.
constexpr absl::string_view kUncallable[] = {"append",  "extend", "insert",  "remove",
                                             "reverse", "sort",   "strftime"};

}  // namespace

void CheckMethod(absl::string_view name) {
  const auto has_it = [&](absl::Span<const NamedBuiltin> methods) {
    return std::ranges::find(methods, name, &NamedBuiltin::name) != methods.end();
  };
  if (has_it(kStringMethods) || has_it(kDictMethods) || has_it(kListMethods)) return;
  if (name == "cycle" || std::ranges::count(kUncallable, name) > 0) return;  // loop.cycle
  Fail("unknown method '", name, "'");
}

std::optional<Value> BindMethod(const Value& subject, const Value& name) {
  const NamedBuiltin* method = FindMethod(subject, name.text());
  if (method == nullptr) return std::nullopt;
  if (method->function == nullptr) return Undefined(name);
  return Function([=](const Arguments& arguments) { return method->function(subject, arguments); },
                  subject);
}

Value CallMethod(const Value& subject, absl::string_view name, const Arguments& arguments) {
  const NamedBuiltin* method = FindMethod(subject, name);
  if (method == nullptr) subject.FailExpecting(absl::StrCat("something with ", name, "()"));
  return method->function(subject, arguments);
}

}  // namespace lockstep::jinja
