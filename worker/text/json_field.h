#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>
#include <absl/strings/string_view.h>
#include <simdjson.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {

inline absl::string_view ToAbsl(std::string_view text) { return {text.data(), text.size()}; }

// A place in a simdjson document, which may hold nothing. Reading the wrong type there gives a
// default and records an error that names the place. The first error is kept, so a reader goes
// straight through and checks once.
class JsonField {
 public:
  // The document and `first_error` must outlive this field and all that come from it.
  JsonField(simdjson::dom::element root, absl::Status& first_error)
      : JsonField(ValueOf(root), "", &first_error) {}

  JsonField operator[](absl::string_view key) const {
    Get<simdjson::dom::object>("an object");
    return {value_[std::string_view(key.data(), key.size())],
            absl::StrCat(path_, path_.empty() ? "" : ".", absl::Utf8SafeCEscape(key)),
            first_error_};
  }

  // There, and not null.
  explicit operator bool() const { return !value_.error() && !value_.is_null(); }

  // `T` is any type that simdjson reads, and `expected` is its name for the user.
  template <typename T>
  T Get(absl::string_view expected) const {
    T result{};
    if (value_.get(result)) Invalid("expected ", expected);
    return result;
  }

  bool Bool(bool if_absent = false) const { return *this ? Get<bool>("true or false") : if_absent; }
  absl::string_view String() const { return ToAbsl(Get<std::string_view>("a string")); }

  int Int(int max) const {
    const auto number = Get<uint64_t>("a whole number");
    if (std::cmp_less_equal(number, max)) return static_cast<int>(number);
    Invalid(number, " is over the limit of ", max);
    return 0;
  }

  std::vector<JsonField> Items() const {
    std::vector<JsonField> items;
    const auto array = Get<simdjson::dom::array>("a list");
    if (failed()) return items;
    for (const simdjson::dom::element item : array) {
      items.push_back({ValueOf(item), absl::StrCat(path_, "[", items.size(), "]"), first_error_});
    }
    return items;
  }

  // The position of this string among `names`.
  int OneOf(std::initializer_list<absl::string_view> names) const {
    for (int index = 0; const absl::string_view name : names) {
      if (name == String()) return index;
      ++index;
    }
    NoneOf(absl::StrJoin(names, ", "));
    return 0;
  }

  // Records that this string is none of the `supported` ones.
  void NoneOf(absl::string_view supported) const {
    Unsupported(absl::StrCat(Quoted(String()), " (lockstep reads ", supported, ")"));
  }

  void Unsupported(absl::string_view what) const {
    Check(absl::UnimplementedError(absl::StrCat("no support for ", what)));
  }

  template <typename... Pieces>
  void Invalid(const Pieces&... pieces) const {
    Check(InvalidArgument(pieces...));
  }

  // Records `status` against this place, and returns whether it is OK.
  bool Check(const absl::Status& status) const {
    if (!status.ok()) first_error_->Update(path_.empty() ? status : WithContext(path_, status));
    return status.ok();
  }

  // Whether there has been an error anywhere in the document.
  bool failed() const { return !first_error_->ok(); }

 private:
  using Value = simdjson::simdjson_result<simdjson::dom::element>;

  static Value ValueOf(simdjson::dom::element element) { return element; }

  JsonField(const Value& value, std::string path, absl::Status* first_error)
      : value_(value), path_(std::move(path)), first_error_(first_error) {}

  Value value_;
  std::string path_;
  absl::Status* first_error_;
};

}  // namespace lockstep
