// Which modules a quantization config means by its lists of names and patterns. For one thread.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_set.h>

#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/family.h"

struct pcre2_real_code_8;

namespace lockstep {

// A matrix as transformers sees it.
struct Module {
  Module(const Family& family, Role role, int layer);

  Role role;
  bool in_a_layer;
  bool is_linear;  // Or else a table of embeddings.
  // Versions of transformers differ on the prefix in a multimodal model, and config.json does not
  // tell which one wrote it. Any of these counts.
  std::vector<std::string> names;
};

// Regular expressions that match from the start of a name, as Python's re.match does. A config is
// not trusted, so their number and the work of all their matches are bounded. Errors go to the
// status of `config`.
class Patterns {
 public:
  Patterns(ConfigReader config, std::string key);

  void Add(const std::string& pattern);
  void AddIfValid(const std::string& pattern);

  // The index of the first that matches.
  std::optional<int> Find(const Module& module) const;

 private:
  struct Pattern {
    std::string text;
    std::shared_ptr<pcre2_real_code_8> code;
  };

  int Compile(const std::string& pattern);  // Returns PCRE2's error, or 0.

  ConfigReader config_;
  std::string key_;
  std::vector<Pattern> patterns_;
  mutable int64_t steps_left_;
};

// The modules that stay in floats, as `modules_to_not_convert` and its kin list them. An entry is
// some dotted parts of a name, the end of a name, or a pattern for the name or for a parent's.
class SkipList {
 public:
  SkipList(const ConfigReader& config, const std::string& key);

  bool Contains(const Module& module) const;

 private:
  bool ContainsPartOf(absl::string_view name) const;

  absl::flat_hash_set<std::string> parts_;
  Patterns patterns_;
};

}  // namespace lockstep
