#include <ctime>

#include "worker/base/utf8.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

Value Range(const Arguments& arguments) {
  const auto [first, second, third] =
      arguments.Bind({{"start"}, {"stop", None()}, {"step", Int(1)}});
  const bool from_zero = arguments.positional.size() == 1;
  const Integer stop = (from_zero ? first : second).integer();
  const Integer step = third.integer();
  if (step == 0) Fail("a range's step cannot be zero");
  Values items;
  for (Integer i = from_zero ? 0 : first.integer(); step > 0 ? i < stop : i > stop; i += step) {
    if (items.size() == kMaxRangeSize) Fail("a range is longer than the limit of ", kMaxRangeSize);
    items.push_back(Int(i));
  }
  return List(std::move(items), Kind::kRange);
}

Value MakeDict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) Fail("expected at most one argument without a name");
  Entries entries;
  for (const Value& source : arguments.positional) {
    if (source.is(Kind::kUndefined)) source.FailExpecting("a dict");
    if (source.is(Kind::kDict)) {
      entries = source.entries();
      continue;
    }
    for (const Value& item : Iterate(source)) {
      const Value pair = Iterate(item);
      if (Length(pair) != 2) item.FailExpecting("a key and a value");
      Put(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) Put(entries, name, value);
  return Dict(std::move(entries));
}

Value MakeNamespace(const Arguments& arguments) {
  const Value attributes = MakeDict(arguments);
  Value result = Namespace();
  for (const auto& [name, value] : attributes.entries()) result.SetAttribute(name, value);
  return result;
}

Value RaiseException(const Arguments& arguments) {
  const auto [message] = arguments.Bind({{"message"}});
  throw Error{.message = ToString(message).text(), .raised = true};
}

Value StrftimeNow(const Arguments& arguments) {
  const auto [format] = arguments.Bind({{"format"}});
  const time_t now = time(nullptr);
  tm local;
  localtime_r(&now, &local);
  std::string text(1024, '\0');
  SpendOnBytes(text.size() + format.text().size());
  // The added space tells an empty result from one that does not fit.
  text.resize(strftime(text.data(), text.size(), (" " + format.text()).c_str(), &local));
  if (text.empty() || !IsUtf8(text)) Fail("strftime_now cannot use this format");
  return String(text.substr(1));
}

}  // namespace

Value Globals() {
  return Dict({{String("range"), Function(Range)},
               {String("dict"), Function(MakeDict)},
               {String("namespace"), Function(MakeNamespace)},
               {String("raise_exception"), Function(RaiseException)},
               {String("strftime_now"), Function(StrftimeNow)}});
}

}  // namespace lockstep::jinja
