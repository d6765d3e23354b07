// The flags of a job, as a table. The command line, a --config file and the environment all give
// Settings of them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/flags/job_options.h"

namespace lockstep {

// Each has the flags of those before it: `download`, `run`, `batch`, `serve` and `plan`, the
// worker.
enum class Scope : uint8_t { kModel, kEngine, kBatch, kServer, kWorker };

// Takes one value. Returns a note for the user, which is mostly empty.
using Setter = std::function<absl::StatusOr<std::string>(const std::string& value)>;

struct Flag {
  enum class Takes : uint8_t {
    kOne,
    kSwitch,    // "true" if it stands alone, and "false" after "--no-".
    kOptional,  // "true" if it stands alone.
    kList,      // Every word up to the next flag.
    kEach,      // The next word, even one with dashes. Every mention counts.
    kObject,    // JSON, whole or a member at a time: --flag.member VALUE.
  };
  enum class Support : uint8_t { kEnforced, kIgnored, kRefused };

  std::vector<std::string> names;  // The first is ours.
  Setter set;
  Takes takes = Takes::kOne;
  std::vector<std::string> variables;  // The first that is set counts.
  std::string value_name;
  std::string help;           // Empty: --help leaves it out.
  bool secret = false;        // Its values never enter a message or a command line.
  bool for_launcher = false;  // Workers neither get it nor take it.
  bool joins_words = false;   // Its list is set as one value, with spaces between the words.

  std::string group;
  Scope scope = Scope::kEngine;
  Support support = Support::kEnforced;

  const std::string& name() const { return names.front(); }
  bool IsIn(Scope command) const {
    return scope <= command && !(for_launcher && command == Scope::kWorker);
  }
};

using Flags = std::vector<Flag>;

// Ours, with the names that vLLM and text-generation-inference have for them. They set `options`,
// which must outlive them.
Flags EnforcedFlags(JobOptions& options);

// Those of other servers that we ignore or refuse.
Flags ForeignFlags();

Flags AllFlags(JobOptions& options);

// By any of its names, with dashes or underscores. Null if there is none.
const Flag* FindFlag(const Flags& flags, absl::string_view name);

// Quotes a word that was not expected, but only as far as it looks like a name: there may be a key
// in the rest, as in "--api-key KEY" or "api-key:KEY".
std::string QuotedName(absl::string_view word);

// One mention of a flag.
struct Setting {
  enum class Source : uint8_t { kVariable, kConfigFile, kCommandLine };  // The later wins.

  const Flag* flag;
  Source source;
  std::string origin;  // What messages call it: "--num-shard", "NUM_SHARD", "a.yaml:3: port".
  std::vector<std::string> values;
  std::string member;  // Of an object, if `values` is not the whole of it.
  bool negated = false;
};

// Also reads "--no-SWITCH" and "--OBJECT.member". The flag is null if `name` is unknown.
Setting NameSetting(const Flags& flags, absl::string_view name, Setting::Source source);

}  // namespace lockstep
