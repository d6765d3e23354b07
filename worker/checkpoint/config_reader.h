#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/json.h"

namespace lockstep {

// Typed access to one object of a JSON configuration file. For one thread.
//
// An absent key takes its default, if it has one. A null is not absent: it reads as no value.
// The empty key never has one.
// A bad value is recorded and a harmless one returned, so that a mapping reads straight through
// and asks for status() at the end. Copies and sections share that status.
class ConfigReader {
 public:
  static absl::StatusOr<ConfigReader> Open(const std::filesystem::path& path);

  // `source` names the text in errors.
  static absl::StatusOr<ConfigReader> Parse(absl::string_view text, absl::string_view source);

  // The object under `key`; an empty one if the key has no value.
  ConfigReader Section(absl::string_view key) const;

  // Every member, in the order written. Each must be an object.
  std::vector<std::pair<std::string, ConfigReader>> Sections() const;

  // The same object, with `defaults`, a JSON object of plain values, behind it.
  ConfigReader WithDefaults(absl::string_view defaults) const;

  bool empty() const;
  bool Has(absl::string_view key) const { return Value(key) != nullptr; }
  bool HasString(absl::string_view key) const;

  std::optional<bool> Bool(absl::string_view key) const;
  std::optional<int> Int(absl::string_view key, int min, int max) const;
  std::optional<double> Number(absl::string_view key, double min, double max) const;
  std::optional<std::string> String(absl::string_view key) const;

  int RequiredInt(absl::string_view key, int min, int max) const;
  double RequiredNumber(absl::string_view key, double min, double max) const;

  // A lone value counts as a list of one.
  std::vector<int> Ints(absl::string_view key, int min, int max) const;
  std::vector<std::string> Strings(absl::string_view key) const;

  // The strings of a list of lists, as one list.
  std::vector<std::string> NestedStrings(absl::string_view key) const;

  // Records "FILE: SECTION.KEY PROBLEM", unless an error came before.
  void Reject(absl::string_view key, absl::string_view problem,
              absl::StatusCode code = absl::StatusCode::kInvalidArgument) const;

  // The same, as kUnimplemented, for a value that is not among those `supported`.
  void RejectChoice(absl::string_view key, absl::string_view value,
                    absl::string_view supported) const;

  absl::Status status() const;

 private:
  struct File;

  ConfigReader(std::shared_ptr<File> file, const Json* object, std::string prefix);

  ConfigReader AsSection(absl::string_view key, const Json* value) const;
  const Json* Value(absl::string_view key) const;  // Null if there is none.
  std::vector<const Json*> Values(absl::string_view key) const;
  int AsInt(absl::string_view key, const Json& value, int min, int max) const;
  std::string AsString(absl::string_view key, const Json& value) const;
  void RejectValue(absl::string_view key, absl::string_view expected, const Json& value) const;

  std::shared_ptr<File> file_;
  const Json* object_;  // Inside `file_`. Null stands for an empty object.
  std::shared_ptr<const Json> defaults_;
  std::string prefix_;
};

}  // namespace lockstep
