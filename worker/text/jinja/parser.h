#pragma once

#include <absl/strings/string_view.h>

#include "worker/text/jinja/syntax.h"

namespace lockstep::jinja {

// Resolves every filter and test, even in a branch that may never run. `source` must be UTF-8.
Program ParseProgram(absl::string_view source);

}  // namespace lockstep::jinja
