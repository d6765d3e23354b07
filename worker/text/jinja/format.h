#pragma once

#include <absl/strings/string_view.h>

#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// Python's `format % operand`, for %s, %r, %d, %f and %%.
Value FormatPercent(absl::string_view format, const Value& operand);

// Python's `format.format(...)`, for {}, {0} and {name}.
Value FormatBraces(absl::string_view format, const Arguments& arguments);

}  // namespace lockstep::jinja
