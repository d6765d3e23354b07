#include "worker/api/routes/body.h"

#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

// 5.0 is one too, since JavaScript cannot tell.
bool IsInt(const Json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) <= std::numeric_limits<int>::max();
}

}  // namespace

Field::Field(Json* value, std::string path, absl::Status& first_error)
    : value_(value == nullptr || value->is_null() ? nullptr : value),
      path_(std::move(path)),
      first_error_(&first_error) {}

bool Field::is_text() const { return *this && value_->is_string(); }
bool Field::is_list() const { return *this && value_->is_array(); }
bool Field::is_number() const { return *this && value_->is_number(); }
size_t Field::size() const { return is_list() ? value_->size() : 0; }

bool Field::Expect(bool is_right, absl::string_view wanted) const {
  if (is_right) return true;
  const char* article = value_->is_structured() ? "an " : "a ";
  Refuse(" must be ", wanted, ", not ",
         value_->is_number() ? value_->dump() : absl::StrCat(article, value_->type_name()));
  return false;
}

Field Field::operator[](absl::string_view key) const {
  Json* member = nullptr;
  if (*this && Expect(value_->is_object(), "an object")) {
    if (const auto found = value_->find(std::string(key)); found != value_->end()) member = &*found;
  }
  return {member, absl::StrCat(path_, path_.empty() ? "" : ".", key), *first_error_};
}

Field Field::At(size_t index) const {
  return {index < size() ? &(*value_)[index] : nullptr, absl::StrCat(path_, "[", index, "]"),
          *first_error_};
}

void Field::ForEachMember(absl::FunctionRef<void(const std::string&, const Field&)> visit) const {
  if (!*this || !Expect(value_->is_object(), "an object")) return;
  for (auto& [key, member] : value_->get_ref<Json::object_t&>()) {
    visit(key, {&member, path_, *first_error_});
  }
}

std::optional<bool> Field::Bool() const {
  if (!*this || !Expect(value_->is_boolean(), "true or false")) return std::nullopt;
  return value_->get<bool>();
}

std::optional<int> Field::Int() const {
  if (!*this || !Expect(IsInt(*value_), "a 32-bit integer")) return std::nullopt;
  return value_->get<int>();
}

std::optional<uint64_t> Field::Bits() const {
  if (*this && IsInt(*value_)) return value_->get<int>();
  if (!*this || !Expect(value_->is_number_integer(), "a 64-bit integer")) return std::nullopt;
  return value_->get<uint64_t>();
}

std::optional<float> Field::Float() const {
  if (!*this || !Expect(value_->is_number(), "a number")) return std::nullopt;
  return value_->get<float>();
}

std::optional<std::string> Field::Text() const {
  if (!*this || !Expect(is_text(), "a string")) return std::nullopt;
  return value_->get<std::string>();
}

std::vector<std::string> Field::Texts() const {
  if (is_text()) return {value_->get<std::string>()};
  if (!*this || !Expect(is_list(), "a string or a list of strings")) return {};
  std::vector<std::string> texts;
  for (size_t i = 0; i < size() && first_error_->ok(); ++i) {
    At(i).Require();
    texts.push_back(At(i).Text().value_or(""));
  }
  return texts;
}

std::vector<TokenId> Field::TokenIds() const {
  if (!*this || !Expect(is_list(), "a list of token ids")) return {};
  std::vector<TokenId> ids;
  ids.reserve(size());
  for (const Json& item : *value_) {
    if (!IsInt(item)) {
      At(ids.size()).Refuse(" must be a token id");
      return {};
    }
    ids.push_back(item.get<TokenId>());
  }
  return ids;
}

bool Field::IsNeutral(absl::string_view neutral) const {
  if (!*this || (is_list() && size() == 0)) return true;
  if (is_text() && value_->get_ref<const std::string&>().empty()) return true;
  return *value_ == Json::parse(neutral.begin(), neutral.end());
}

void Field::Require() const {
  if (!*this) Refuse(" is missing");
}

void RefuseUnsupported(const Field& object, std::span<const Unsupported> options) {
  for (const auto& [key, neutral] : options) {
    const Field field = object[key];
    if (field.IsNeutral(neutral)) continue;
    field.Refuse(" is not supported; leave it out",
                 neutral == "null" ? "" : absl::StrCat(", or send ", neutral));
  }
}

struct Body::State {
  Json json;
  absl::Status first_error;
};

absl::StatusOr<Body> Body::Parse(std::string text, Charge& charge) {
  const int64_t text_bytes = charge.size();
  ASSIGN_OR_RETURN(Json json, ParseClientJson(std::exchange(text, {}), "the request's body",
                                              charge.CheckOnTop()));
  if (!json.is_object()) return InvalidArgument("the request's body must be a JSON object");
  charge.ForceResize(charge.size() - text_bytes);
  Body body;
  body.state_ = std::make_shared<State>(State{std::move(json)});
  return body;
}

Field Body::root() const { return {&state_->json, "", state_->first_error}; }
Json& Body::json() const { return state_->json; }
absl::Status Body::status() const { return state_->first_error; }

}  // namespace lockstep
