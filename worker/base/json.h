// Declarations only: a file that looks inside a value includes <nlohmann/json.hpp> itself.
#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <nlohmann/json_fwd.hpp>

namespace lockstep {

// Keeps keys in the order written, as Python does; chat templates can tell.
using Json = nlohmann::ordered_json;

// `source` names the text in errors.
absl::StatusOr<Json> ParseJson(absl::string_view text, absl::string_view source);

// A file that must hold one JSON object.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

// One line, with U+FFFD for bytes that are not UTF-8.
std::string ToJsonLine(const Json& value);

}  // namespace lockstep
