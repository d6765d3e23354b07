#include "worker/checkpoint/config_reader.h"

#include <cmath>
#include <utility>

#include <glog/logging.h>
#include <nlohmann/json.hpp>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

std::string Describe(const Json& value) {
  if (value.is_string()) return Quoted(value.get_ref<const std::string&>());
  return value.is_structured() ? absl::StrCat("an ", value.type_name()) : ToJsonLine(value);
}

bool IsNumberIn(const Json& value, double min, double max) {
  return value.is_number() && min <= value.get<double>() && value.get<double>() <= max;
}

}  // namespace

struct ConfigReader::File {
  std::string path;
  Json root;
  absl::Status first_error;
};

ConfigReader::ConfigReader(std::shared_ptr<File> file, const Json* object, std::string prefix)
    : file_(std::move(file)), object_(object), prefix_(std::move(prefix)) {}

absl::StatusOr<ConfigReader> ConfigReader::Open(const std::filesystem::path& path) {
  const auto file = std::make_shared<File>();
  file->path = path;
  ASSIGN_OR_RETURN(file->root, ReadJsonObject(path));
  return ConfigReader(file, &file->root, "");
}

absl::StatusOr<ConfigReader> ConfigReader::Parse(absl::string_view text, absl::string_view source) {
  const auto file = std::make_shared<File>();
  file->path = std::string(source);
  ASSIGN_OR_RETURN(file->root, ParseJson(text, source));
  if (!file->root.is_object()) return InvalidArgument(source, " is not a JSON object");
  return ConfigReader(file, &file->root, "");
}

ConfigReader ConfigReader::Section(absl::string_view key) const {
  return AsSection(key, Value(key));
}

std::vector<std::pair<std::string, ConfigReader>> ConfigReader::Sections() const {
  std::vector<std::pair<std::string, ConfigReader>> sections;
  if (object_ == nullptr) return sections;
  for (const auto& [key, value] : object_->items()) {
    sections.emplace_back(key, AsSection(Quoted(key), value.is_null() ? nullptr : &value));
  }
  return sections;
}

ConfigReader ConfigReader::WithDefaults(absl::string_view defaults) const {
  absl::StatusOr<Json> parsed = ParseJson(defaults, "a table of defaults");
  CHECK(parsed.ok()) << parsed.status();
  ConfigReader reader = *this;
  reader.defaults_ = std::make_shared<const Json>(*std::move(parsed));
  return reader;
}

bool ConfigReader::empty() const { return object_ == nullptr || object_->empty(); }

bool ConfigReader::HasString(absl::string_view key) const {
  return Has(key) && Value(key)->is_string();
}

std::optional<bool> ConfigReader::Bool(absl::string_view key) const {
  const Json* value = Value(key);
  if (value == nullptr) return std::nullopt;
  if (value->is_boolean()) return value->get<bool>();
  RejectValue(key, "true or false", *value);
  return false;
}

std::optional<int> ConfigReader::Int(absl::string_view key, int min, int max) const {
  const Json* value = Value(key);
  if (value == nullptr) return std::nullopt;
  return AsInt(key, *value, min, max);
}

std::optional<double> ConfigReader::Number(absl::string_view key, double min, double max) const {
  const Json* value = Value(key);
  if (value == nullptr) return std::nullopt;
  if (IsNumberIn(*value, min, max)) return value->get<double>();
  RejectValue(key, absl::StrCat("a number from ", min, " to ", max), *value);
  return min;
}

std::optional<std::string> ConfigReader::String(absl::string_view key) const {
  const Json* value = Value(key);
  if (value == nullptr) return std::nullopt;
  return AsString(key, *value);
}

int ConfigReader::RequiredInt(absl::string_view key, int min, int max) const {
  if (!Has(key)) Reject(key, "needs a value");
  return Int(key, min, max).value_or(min);
}

double ConfigReader::RequiredNumber(absl::string_view key, double min, double max) const {
  if (!Has(key)) Reject(key, "needs a value");
  return Number(key, min, max).value_or(min);
}

std::vector<int> ConfigReader::Ints(absl::string_view key, int min, int max) const {
  std::vector<int> ints;
  for (const Json* value : Values(key)) ints.push_back(AsInt(key, *value, min, max));
  return ints;
}

std::vector<std::string> ConfigReader::Strings(absl::string_view key) const {
  std::vector<std::string> strings;
  for (const Json* value : Values(key)) strings.push_back(AsString(key, *value));
  return strings;
}

std::vector<std::string> ConfigReader::NestedStrings(absl::string_view key) const {
  std::vector<std::string> strings;
  for (const Json* list : Values(key)) {
    for (const Json& value : *list) strings.push_back(AsString(key, value));
  }
  return strings;
}

void ConfigReader::Reject(absl::string_view key, absl::string_view problem,
                          absl::StatusCode code) const {
  file_->first_error.Update({code, absl::StrCat(file_->path, ": ", prefix_, key, " ", problem)});
}

void ConfigReader::RejectChoice(absl::string_view key, absl::string_view value,
                                absl::string_view supported) const {
  Reject(key, absl::StrCat(value, " is not supported; these are: ", supported),
         absl::StatusCode::kUnimplemented);
}

absl::Status ConfigReader::status() const { return file_->first_error; }

ConfigReader ConfigReader::AsSection(absl::string_view key, const Json* value) const {
  if (value != nullptr && !value->is_object()) {
    RejectValue(key, "an object", *value);
    value = nullptr;
  }
  return {file_, value, absl::StrCat(prefix_, key, ".")};
}

const Json* ConfigReader::Value(absl::string_view key) const {
  if (key.empty()) return nullptr;
  for (const Json* object : {object_, defaults_.get()}) {
    if (object == nullptr) continue;
    const auto found = object->find(std::string(key));
    if (found != object->end()) return found->is_null() ? nullptr : &*found;
  }
  return nullptr;
}

std::vector<const Json*> ConfigReader::Values(absl::string_view key) const {
  const Json* value = Value(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

int ConfigReader::AsInt(absl::string_view key, const Json& value, int min, int max) const {
  if (IsNumberIn(value, min, max) && std::trunc(value.get<double>()) == value.get<double>()) {
    return value.get<int>();
  }
  RejectValue(key, absl::StrCat("an integer from ", min, " to ", max), value);
  return min;
}

std::string ConfigReader::AsString(absl::string_view key, const Json& value) const {
  if (value.is_string()) return value.get<std::string>();
  RejectValue(key, "a string", value);
  return "";
}

void ConfigReader::RejectValue(absl::string_view key, absl::string_view expected,
                               const Json& value) const {
  Reject(key, absl::StrCat("must be ", expected, ", not ", Describe(value)));
}

}  // namespace lockstep
