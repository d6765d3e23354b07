#include "worker/base/json.h"

#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {

absl::StatusOr<Json> ParseJson(absl::string_view text, absl::string_view source) {
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    const absl::string_view what = error.what();  // "[json.exception.NAME] reason"
    return InvalidArgument(source, " is not valid JSON:", what.substr(what.find(']') + 1));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  ASSIGN_OR_RETURN(Json value, ParseJson(text, path.string()));
  if (!value.is_object()) return InvalidArgument(path.string(), " must hold a JSON object");
  return value;
}

std::string ToJsonLine(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
