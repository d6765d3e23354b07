// JSON written straight to text. An answer with logprobs would take ten times the room as a tree.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <absl/strings/cord.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

namespace lockstep {

class JsonList;
class JsonObject;

// Text that only grows. A cord made by joining short cords takes over twice its size, and is slow
// to make; so short pieces are copied, and only long ones shared.
class TextBuffer {
 public:
  void Append(absl::string_view text);
  void Append(const TextBuffer& other);

  size_t size() const { return head_.size() + tail_.size(); }
  absl::Cord ToCord() const;

 private:
  absl::Cord head_;
  std::string tail_;  // Always short.
};

// One value, as text.
class JsonText {
 public:
  // NOLINTBEGIN(google-explicit-constructor): so that values can be written as they are.
  JsonText(std::nullptr_t /*null*/) { text_.Append("null"); }
  JsonText(bool value) { text_.Append(value ? "true" : "false"); }
  JsonText(std::integral auto number) { text_.Append(absl::AlphaNum(number).Piece()); }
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

  absl::Cord text() const { return text_.ToCord(); }
  const TextBuffer& buffer() const { return text_; }

 private:
  TextBuffer text_;
};

class JsonList {
 public:
  JsonList& Add(const JsonText& item);

  bool empty() const { return items_.size() == 0; }
  int64_t bytes() const { return std::ssize(items_); }

 private:
  friend class JsonText;

  TextBuffer items_;
};

class JsonObject {
 public:
  JsonObject& Add(absl::string_view key, const JsonText& value);

  bool empty() const { return members_.size() == 0; }

 private:
  friend class JsonText;

  TextBuffer members_;
};

// A server-sent event.
absl::Cord Event(const JsonText& data);

}  // namespace lockstep
