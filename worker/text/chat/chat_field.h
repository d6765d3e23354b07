// Taking a chat request apart, and building a template's variables, without copying any text.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "worker/base/invalid_field.h"
#include "worker/base/json.h"

namespace lockstep {

// A value of the request, moved out of it, and its path for errors. Absent is null.
struct ChatField {
  explicit operator bool() const { return !value.is_null(); }

  ChatField Take(absl::string_view key) {
    const auto found = value.find(std::string(key));
    return {found == value.end() ? Json() : std::exchange(*found, nullptr),
            absl::StrCat(path, path.empty() ? "" : ".", key)};
  }

  ChatField TakeItem(size_t index) {
    return {std::move(value[index]), absl::StrCat(path, "[", index, "]")};
  }

  absl::Status Expect(bool holds, absl::string_view what) const {
    if (holds) return absl::OkStatus();
    if (value.is_null()) return InvalidField(path, " is missing; give ", what);
    return InvalidField(path, " must be ", what, ", not a JSON ", value.type_name());
  }

  absl::Status ExpectString() const { return Expect(value.is_string(), "a string"); }
  absl::Status ExpectObject() const { return Expect(value.is_object(), "an object"); }
  absl::Status ExpectList() const { return Expect(value.is_array(), "a list"); }

  std::string& text() { return value.get_ref<std::string&>(); }

  Json value;
  std::string path;
};

// Takes the same time however many keys there are, so `key` must be new. The room is reserved
// beforehand because an object that grows copies all that it holds.
inline void AppendMember(Json& object, const std::string& key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(key, std::move(value));
}

inline Json ObjectWithRoom(size_t num_keys) {
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(num_keys);
  return object;
}

}  // namespace lockstep
