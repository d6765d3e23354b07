#pragma once

#include <string>

#include "worker/text/jinja/syntax.h"
#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// Renders `program`. Of two variables with one name, the later counts.
std::string Evaluate(const Program& program, const Entries& variables);

}  // namespace lockstep::jinja
