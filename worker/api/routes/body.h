// A request's JSON, read field by field. A field of the wrong type reads as absent, and the first
// such mistake is kept: so a route reads all that it needs, and then checks once.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "kernels/types.h"
#include "worker/api/queue_budget.h"
#include "worker/base/invalid_field.h"
#include "worker/base/json.h"

namespace lockstep {

// A place in a Body, which must outlive it. A null is as good as absent.
class Field {
 public:
  Field(Json* value, std::string path, absl::Status& first_error);

  explicit operator bool() const { return value_ != nullptr; }
  bool is_text() const;
  bool is_list() const;
  bool is_number() const;
  size_t size() const;  // Of a list.

  Field operator[](absl::string_view key) const;
  Field At(size_t index) const;  // Absent past the end.
  void ForEachMember(absl::FunctionRef<void(const std::string& key, const Field&)> visit) const;

  std::optional<bool> Bool() const;
  std::optional<int> Int() const;
  std::optional<uint64_t> Bits() const;  // Any integer of 64 bits, signed or not.
  std::optional<float> Float() const;
  std::optional<std::string> Text() const;
  std::vector<std::string> Texts() const;  // A list of them, or just one.
  std::vector<TokenId> TokenIds() const;

  // `neutral` is JSON. An absent field, an empty string and an empty list are neutral too.
  bool IsNeutral(absl::string_view neutral = "null") const;

  // The message follows the field's path.
  template <typename... Pieces>
  void Refuse(const Pieces&... pieces) const {
    if (first_error_->ok()) *first_error_ = InvalidField(path_, pieces...);
  }

  void Require() const;

 private:
  bool Expect(bool is_right, absl::string_view wanted) const;

  Json* value_;
  std::string path_;
  absl::Status* first_error_;
};

// An option of the protocol that we lack. It is refused, unless its value changes nothing.
struct Unsupported {
  absl::string_view key;
  absl::string_view neutral = "null";
};

void RefuseUnsupported(const Field& object, std::span<const Unsupported> options);

class Body {
 public:
  // `charge` then covers the parsed value, in place of `text`.
  static absl::StatusOr<Body> Parse(std::string text, Charge& charge);

  Field root() const;
  Field operator[](absl::string_view key) const { return root()[key]; }
  Json& json() const;
  absl::Status status() const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace lockstep
