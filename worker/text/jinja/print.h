// Values as text. What Python would print as an address (a generator, a function) is an error.
#pragma once

#include <functional>
#include <string>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// Python's `str`, under which undefined is empty. ToString leaves Markup as it is.
void Print(const Value& value, TextBuilder& out);
Value ToString(const Value& value);

// Python's `repr`.
void PrintRepr(const Value& value, TextBuilder& out);

// As Markup, with HTML's special characters escaped unless it was Markup already.
Value EscapeHtml(const Value& value);

// Copies `text`, with each character replaced by `escape` of it, unless that is empty.
void PrintEscaped(absl::string_view text, const std::function<std::string(char32_t)>& escape,
                  TextBuilder& out);

}  // namespace lockstep::jinja
