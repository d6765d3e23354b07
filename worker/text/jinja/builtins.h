// What a template can call: filters, tests, methods and global functions.
#pragma once

#include <optional>

#include <absl/strings/string_view.h>

#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// `subject | filter(arguments)`, `subject is test(arguments)` or `subject.method(arguments)`.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

struct NamedBuiltin {
  absl::string_view name;
  Builtin function;
};

// Each fails on a name that it does not know.
Builtin FindFilter(absl::string_view name);
Builtin FindTest(absl::string_view name);

// Fails unless a call of a method of this name can do as it does in Python.
void CheckMethod(absl::string_view name);

// `subject.name`, if Python's type has such a method.
std::optional<Value> BindMethod(const Value& subject, const Value& name);
Value CallMethod(const Value& subject, absl::string_view name, const Arguments& arguments);

// A dict of range, dict, namespace, raise_exception and strftime_now.
Value Globals();

}  // namespace lockstep::jinja
