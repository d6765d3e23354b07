// Declarations only: a file that looks inside a value includes <nlohmann/json.hpp> itself.
#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <nlohmann/json_fwd.hpp>

#include "worker/base/memory_check.h"

namespace lockstep {

// Keeps keys in the order written, as Python does; chat templates can tell.
using Json = nlohmann::ordered_json;

// `source` names the text in errors.
absl::StatusOr<Json> ParseJson(absl::string_view text, absl::string_view source);

inline constexpr size_t kMaxJsonDepth = 64;

// The same for text that anyone may have written: in linear time, nested at most kMaxJsonDepth
// deep, and with `check` told of the memory that the value takes.
absl::StatusOr<Json> ParseClientJson(absl::string_view text, absl::string_view source,
                                     const MemoryCheck& check = {});

// A file that must hold one JSON object.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

// Null if there is none, or if `object` is no object.
const Json& Member(const Json& object, const char* key);

// One line, with U+FFFD for bytes that are not UTF-8.
std::string ToJsonLine(const Json& value);

}  // namespace lockstep
