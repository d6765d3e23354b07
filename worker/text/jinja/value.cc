#include "worker/text/jinja/value.h"

#include <algorithm>
#include <variant>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

class FunctionObject : public Object {
 public:
  explicit FunctionObject(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}
  Value Call(const Arguments& arguments) override { return body_(arguments); }

 private:
  const std::function<Value(const Arguments&)> body_;
};

// Dicts in templates are small, so a search beats a hash table.
size_t IndexOf(const Entries& entries, const Value& key) {
  size_t index = 0;
  while (index < entries.size() && !Equal(entries[index].first, key)) ++index;
  return index;
}

}  // namespace

struct Value::Payload {
  explicit Payload(size_t content_bytes) { memory.Grow(sizeof(Payload) + content_bytes); }

  void Hold(const Value& part) {
    if (part.payload_ == nullptr) return;
    is_data = is_data && part.payload_->is_data;
    depth = std::max(depth, part.payload_->depth + 1);
    if (depth > kMaxValueDepth) {
      Fail("a value is nested deeper than the limit of ", kMaxValueDepth, " levels");
    }
  }

  std::variant<std::string, Values, Entries, std::unique_ptr<Object>> content;
  Reservation memory;
  size_t num_generated = 0;
  int depth = 0;
  bool is_data = true;  // Neither is nor holds a namespace or an object.
};

Value::Value() = default;
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(Kind kind, std::shared_ptr<Payload> payload)
    : kind_(kind), payload_(std::move(payload)) {}

absl::string_view Value::type_name() const {
  constexpr const char* kNames[] = {"undefined", "none",        "bool",       "int",       "float",
                                    "str",       "Markup",      "list",       "tuple",     "range",
                                    "dict_keys", "dict_values", "dict_items", "generator", "dict",
                                    "namespace", "function"};
  return kNames[static_cast<int>(kind_)];
}

Integer Value::integer() const {
  if (!is_integer()) FailExpecting("an integer");
  return integer_;
}

int64_t Value::index() const {
  constexpr Integer kFar = Integer{1} << 60;
  return static_cast<int64_t>(std::clamp(integer(), -kFar, kFar));
}

double Value::number() const {
  if (!is_number()) FailExpecting("a number");
  return is_integer() ? static_cast<double>(integer_) : float_;
}

const std::string& Value::text() const {
  if (!is_string()) FailExpecting("a string");
  return std::get<std::string>(payload_->content);
}

const Values& Value::items() const {
  if (!has_items()) FailExpecting("a list");
  return std::get<Values>(payload_->content);
}

const Entries& Value::entries() const {
  if (!is(Kind::kDict) && !is(Kind::kNamespace)) FailExpecting("a dict");
  return std::get<Entries>(payload_->content);
}

Object& Value::object() const {
  if (!is(Kind::kObject)) FailExpecting("a function");
  return *std::get<std::unique_ptr<Object>>(payload_->content);
}

void Value::FailExpecting(absl::string_view what) const {
  if (is(Kind::kUndefined) && payload_ != nullptr) {
    Fail("'", std::get<std::string>(payload_->content), "' is undefined");
  }
  Fail("expected ", what, ", not ", type_name());
}

const Value* Value::Lookup(const Value& key) const {
  const size_t index = IndexOf(entries(), key);
  return index < entries().size() ? &entries()[index].second : nullptr;
}

void Value::SetAttribute(const Value& name, Value value) const {
  if (!is(Kind::kNamespace)) FailExpecting("a namespace to assign to");
  if (name.text().starts_with('_')) Fail("a namespace attribute cannot start with '_'");
  if (value.payload_ != nullptr && !value.payload_->is_data) {
    Fail("a namespace cannot hold a namespace, a function or a loop");
  }
  if (Lookup(name) == nullptr) payload_->memory.Grow(sizeof(Entries::value_type));
  Put(std::get<Entries>(payload_->content), name, std::move(value));
}

bool Value::IsSameAs(const Value& other) const {
  return kind_ == other.kind_ && integer_ == other.integer_ && float_ == other.float_ &&
         payload_ == other.payload_;
}

void Arguments::Bind(const Parameter* parameters, size_t count, Value* values) const {
  if (positional.size() > count) {
    Fail("expected at most ", count, " arguments, not ", positional.size());
  }
  for (const auto& [name, value] : named) {
    const auto matches = [&](const Parameter& parameter) { return parameter.name == name.text(); };
    if (std::none_of(parameters + positional.size(), parameters + count, matches)) {
      Fail("unexpected argument '", name.text(), "'");
    }
  }
  std::copy(positional.begin(), positional.end(), values);
  for (size_t i = positional.size(); i < count; ++i) {
    const Value* value = parameters[i].fallback ? &*parameters[i].fallback : nullptr;
    for (const auto& entry : named) {
      if (entry.first.text() == parameters[i].name) value = &entry.second;
    }
    if (value == nullptr) Fail("missing argument '", parameters[i].name, "'");
    values[i] = *value;
  }
}

Value Object::Attribute(const Value& name) { return Undefined(name); }

Value Undefined(const Value& name) {
  return Value(Kind::kUndefined, name.is_string() ? name.payload_ : nullptr);
}

Value None() { return Value(Kind::kNone); }

Value Bool(bool value) {
  Value result(Kind::kBool);
  result.integer_ = value;
  return result;
}

Value Int(Integer value) {
  Value result(Kind::kInt);
  result.integer_ = value;
  return result;
}

Value Float(double value) {
  Value result(Kind::kFloat);
  result.float_ = value;
  return result;
}

Value String(std::string text, Kind kind) {
  CheckTextSize(text.size());
  auto payload = std::make_shared<Value::Payload>(text.size());
  payload->content = std::move(text);
  return Value(kind, std::move(payload));
}

Value List(Values items, Kind kind) {
  auto payload = std::make_shared<Value::Payload>(items.size() * sizeof(Value));
  for (const Value& item : items) payload->Hold(item);
  payload->content = std::move(items);
  return Value(kind, std::move(payload));
}

Value Dict(Entries entries) {
  auto payload = std::make_shared<Value::Payload>(entries.size() * sizeof(Entries::value_type));
  for (const auto& [key, value] : entries) {
    payload->Hold(key);
    payload->Hold(value);
  }
  payload->content = std::move(entries);
  return Value(Kind::kDict, std::move(payload));
}

Value Namespace() {
  Value result = Dict({});
  result.kind_ = Kind::kNamespace;
  result.payload_->is_data = false;
  return result;
}

Value Wrap(std::unique_ptr<Object> object, const Value& held) {
  auto payload = std::make_shared<Value::Payload>(sizeof(FunctionObject) + sizeof(held));
  payload->Hold(held);
  payload->is_data = false;
  payload->content = std::move(object);
  return Value(Kind::kObject, std::move(payload));
}

Value Function(std::function<Value(const Arguments&)> body, const Value& held) {
  return Wrap(std::make_unique<FunctionObject>(std::move(body)), held);
}

void Put(Entries& entries, const Value& key, Value value) {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) key.FailExpecting("a key");
  const size_t index = IndexOf(entries, key);
  if (index == entries.size()) entries.emplace_back(key, Value());
  entries[index].second = std::move(value);
}

Value Iterate(const Value& value, size_t max_generated) {
  if (value.has_items()) return Value(Kind::kList, value.payload_);
  Values items;
  if (value.is_string()) {
    absl::string_view rest = value.text();
    while (!rest.empty()) items.push_back(String(EncodeChar(TakeChar(rest))));
  } else if (value.is(Kind::kDict)) {
    for (const auto& entry : value.entries()) items.push_back(entry.first);
  } else if (value.is(Kind::kGenerator)) {
    const Values& all = std::get<Values>(value.payload_->content);
    size_t& next = value.payload_->num_generated;
    while (next < all.size() && items.size() < max_generated) items.push_back(all[next++]);
  } else if (!value.is(Kind::kUndefined)) {
    value.FailExpecting("something to iterate over");
  }
  return List(std::move(items));
}

bool IsTrue(const Value& value) {
  if (value.is_number()) return value.number() != 0;
  if (value.is_string()) return !value.text().empty();
  if (value.has_items() || value.is(Kind::kDict)) return Length(value) > 0;
  return !value.is(Kind::kUndefined) && !value.is(Kind::kNone);
}

size_t Length(const Value& value) {
  if (value.is_string()) return CountChars(value.text());
  if (value.has_items()) return value.items().size();
  if (value.is(Kind::kDict)) return value.entries().size();
  if (value.is(Kind::kUndefined)) return 0;
  value.FailExpecting("something with a length");
}

bool Equal(const Value& a, const Value& b) {
  Spend(1);
  if (a.is_string() && b.is_string()) {
    if (a.text().size() != b.text().size()) return false;
    SpendOnBytes(a.text().size());
    return a.text() == b.text();
  }
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.kind() != b.kind()) return false;
  if (a.has_items()) return std::equal(a.begin(), a.end(), b.begin(), b.end(), Equal);
  if (a.is(Kind::kDict)) {
    const auto is_in_b = [&](const auto& entry) {
      const Value* other = b.Lookup(entry.first);
      return other != nullptr && Equal(entry.second, *other);
    };
    return Length(a) == Length(b) && std::all_of(a.entries().begin(), a.entries().end(), is_in_b);
  }
  return a.is(Kind::kUndefined) || a.IsSameAs(b);
}

}  // namespace lockstep::jinja
