#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/flags/flag.h"

namespace lockstep {

// The flags that belong to a command and not to its job, and whether each takes a value.
using CommandFlags = std::map<std::string, bool>;

struct SortedWords {
  std::vector<Setting> settings;         // MODEL is a setting of --model.
  std::vector<std::string> for_command;  // Its own flags, with dashes, and their values.
};

// Reads a command line by the rules of vLLM's, which CLI11 cannot follow: underscores, -tp, dotted
// members, lists. No message quotes a word that may be a secret.
absl::StatusOr<SortedWords> SortWords(std::span<const std::string> words, const Flags& flags,
                                      const CommandFlags& command_flags);

}  // namespace lockstep
