// JSON written straight to text. An answer with logprobs would take ten times the room as a tree.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include <absl/strings/cord.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

namespace lockstep {

class JsonList;
class JsonObject;

// One value, as text.
class JsonText {
 public:
  // NOLINTBEGIN(google-explicit-constructor): so that values can be written as they are.
  JsonText(std::nullptr_t /*null*/) : text_("null") {}
  JsonText(bool value) : text_(value ? "true" : "false") {}
  JsonText(std::integral auto number) : text_(absl::AlphaNum(number).Piece()) {}
  JsonText(float number);            // Finite.
  JsonText(absl::string_view text);  // With U+FFFD for what is not UTF-8.
  JsonText(const char* text) : JsonText(absl::string_view(text)) {}
  JsonText(const std::string& text) : JsonText(absl::string_view(text)) {}
  JsonText(std::span<const int32_t> numbers);
  JsonText(const JsonList& list);
  JsonText(const JsonObject& object);

  template <typename T>
  JsonText(const std::optional<T>& value)
      : JsonText(value ? JsonText(*value) : JsonText(nullptr)) {}
  // NOLINTEND(google-explicit-constructor)

  const absl::Cord& text() const { return text_; }

 private:
  absl::Cord text_;
};

class JsonList {
 public:
  JsonList& Add(const JsonText& item);

  bool empty() const { return items_.empty(); }
  int64_t bytes() const { return std::ssize(items_); }

 private:
  friend class JsonText;

  absl::Cord items_;
};

class JsonObject {
 public:
  JsonObject& Add(absl::string_view key, const JsonText& value);

  bool empty() const { return members_.empty(); }

 private:
  friend class JsonText;

  absl::Cord members_;
};

// A server-sent event.
absl::Cord Event(const JsonText& data);

}  // namespace lockstep
