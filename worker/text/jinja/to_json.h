#pragma once

#include <optional>
#include <string>

#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

Value ToJson(const Value& value, const JsonStyle& style);

}  // namespace lockstep::jinja
