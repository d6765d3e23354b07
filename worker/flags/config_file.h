#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/flags/flag.h"

namespace lockstep {

// vLLM's --config file: a YAML mapping from the names of flags, less their dashes, to values. A
// mapping as a value stands for JSON, and null for no value at all.
absl::StatusOr<std::vector<Setting>> ReadConfigFile(const std::string& path, const Flags& flags);

}  // namespace lockstep
