#include "worker/text/jinja/template.h"

#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include "worker/base/status.h"
#include "worker/base/utf8.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/evaluator.h"
#include "worker/text/jinja/parser.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

constexpr char kRaisedPayload[] = "lockstep/raised";

// A message may quote a client's text, so it is kept to one short line.
absl::Status ToStatus(const Error& error) {
  constexpr size_t kMaxChars = 500;
  std::string message = error.message.substr(0, CharOffset(error.message, kMaxChars));
  if (message.size() < error.message.size()) message += "...";
  for (char& c : message) {
    if (absl::ascii_iscntrl(c)) c = ' ';
  }
  if (!error.raised && error.line != 0) return InvalidArgument("line ", error.line, ": ", message);
  absl::Status status = InvalidArgument(message);
  if (error.raised) status.SetPayload(kRaisedPayload, {});
  return status;
}

Value CheckedString(const std::string& text) {
  if (!IsUtf8(text)) Fail("a variable holds text that is not UTF-8");
  return String(text);
}

Value FromJson(const Json& json, int& depth) {
  if (json.is_string()) return CheckedString(json.get_ref<const std::string&>());
  if (json.is_boolean()) return Bool(json.get<bool>());
  if (json.is_number_unsigned()) return Int(json.get<uint64_t>());
  if (json.is_number_integer()) return Int(json.get<int64_t>());
  if (json.is_number_float()) return Float(json.get<double>());
  if (!json.is_structured()) return None();
  const Descent descent(depth, kMaxValueDepth);
  if (json.is_array()) {
    Values items;
    for (const Json& item : json) items.push_back(FromJson(item, depth));
    return List(std::move(items));
  }
  Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    entries.emplace_back(CheckedString(key), FromJson(item, depth));
  }
  return Dict(std::move(entries));
}

}  // namespace

absl::StatusOr<Template> Template::Parse(absl::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("the template has ", source.size(), " bytes, over the limit of ",
                           kMaxSourceBytes);
  }
  if (!IsUtf8(source)) return InvalidArgument("the template is not UTF-8");
  try {
    return Template(std::make_shared<const Program>(ParseProgram(source)));
  } catch (const Error& error) {
    return ToStatus(error);
  }
}

absl::StatusOr<std::string> Template::Render(std::initializer_list<const Json*> variables,
                                             const Limits& limits) const {
  try {
    Budget budget(limits);
    Entries all = Globals().entries();
    for (const Json* object : variables) {
      int depth = 0;
      const Value dict = FromJson(*object, depth);
      all.insert(all.end(), dict.entries().begin(), dict.entries().end());
    }
    return Evaluate(*program_, all);
  } catch (const Error& error) {
    return ToStatus(error);
  } catch (const MemoryGauge::Refusal& refusal) {
    return refusal.status;
  }
}

bool WasRaised(const absl::Status& status) { return status.GetPayload(kRaisedPayload).has_value(); }

absl::string_view TrimEnd(absl::string_view text) { return StripRight(text); }

}  // namespace lockstep::jinja
