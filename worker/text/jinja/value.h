// The values of a template: Python's, as far as a template can tell.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/string_view.h>

namespace lockstep::jinja {

// Python's integers have no bound. These hold every JSON integer, and overflow is an error.
using Integer = __int128;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kMarkup,  // A string marked `safe`: it HTML-escapes any plain string added to it.
  kList,
  kTuple,
  kRange,
  kDictKeys,
  kDictValues,
  kDictItems,
  kGenerator,  // From `map`, `select` and the like: always true, has no length, is read once.
  kDict,
  kNamespace,
  kObject,
};

class Object;
class Value;
using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

// Cheap to copy: strings and containers are shared. Only namespaces and generators ever change,
// and those never leave the rendering that made them, so threads may share a template's literals.
class Value {
 public:
  Value();  // Undefined.
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integer() const { return is(Kind::kBool) || is(Kind::kInt); }
  bool is_number() const { return is_integer() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_indexed() const { return Kind::kList <= kind_ && kind_ <= Kind::kRange; }
  bool has_items() const { return Kind::kList <= kind_ && kind_ <= Kind::kDictItems; }
  absl::string_view type_name() const;

  // Each of these fails on a value of another kind.
  Integer integer() const;
  int64_t index() const;  // The integer, clamped far beyond any size.
  double number() const;
  const std::string& text() const;
  const Values& items() const;
  const Entries& entries() const;  // Of a dict or a namespace.
  Object& object() const;

  // Fails with "expected WHAT, not TYPE", or with the name of an undefined value.
  [[noreturn]] void FailExpecting(absl::string_view what) const;

  // Lets a loop keep the result of Iterate alive.
  Values::const_iterator begin() const { return items().begin(); }
  Values::const_iterator end() const { return items().end(); }

  // The value of a dict or a namespace under `key`, or null.
  const Value* Lookup(const Value& key) const;

  // Changes a namespace. It takes only data, never another namespace, a macro or a loop: so values
  // form no cycles, and nothing outlives the scope that it points into.
  void SetAttribute(const Value& name, Value value) const;

  // Python's `is`.
  bool IsSameAs(const Value& other) const;

 private:
  struct Payload;

  friend Value Undefined(const Value& name);
  friend Value None();
  friend Value Bool(bool value);
  friend Value Int(Integer value);
  friend Value Float(double value);
  friend Value String(std::string text, Kind kind);
  friend Value List(Values items, Kind kind);
  friend Value Dict(Entries entries);
  friend Value Namespace();
  friend Value Wrap(std::unique_ptr<Object> object, const Value& held);
  friend Value Iterate(const Value& value, size_t max_generated);

  explicit Value(Kind kind, std::shared_ptr<Payload> payload = nullptr);

  Kind kind_ = Kind::kUndefined;
  double float_ = 0;
  Integer integer_ = 0;
  std::shared_ptr<Payload> payload_;
};

// The arguments of a call.
struct Arguments {
  struct Parameter {
    absl::string_view name;
    std::optional<Value> fallback;  // Without one, the argument is required.
  };

  // const auto [separator, count] = arguments.Bind({{"sep"}, {"maxsplit", Int(-1)}});
  template <size_t N>
  std::array<Value, N> Bind(const Parameter (&parameters)[N]) const {
    std::array<Value, N> values;
    Bind(parameters, N, values.data());
    return values;
  }
  void Bind(const Parameter* parameters, size_t count, Value* values) const;
  void ExpectNone() const { Bind(nullptr, 0, nullptr); }

  Values positional;
  Entries named;
};

// A function, a macro or a loop.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value Call(const Arguments& arguments) = 0;
  virtual Value Attribute(const Value& name);
};

// `name` is what was looked for, for the error if the value is used.
Value Undefined(const Value& name);
Value None();
Value Bool(bool value);
Value Int(Integer value);
Value Float(double value);
Value String(std::string text, Kind kind = Kind::kString);
inline Value Substring(absl::string_view text) { return String(std::string(text)); }
Value List(Values items, Kind kind = Kind::kList);
Value Dict(Entries entries);  // With distinct keys: see Put.
Value Namespace();

// `held` is any value that the object keeps alive; it counts towards the nesting limit.
Value Wrap(std::unique_ptr<Object> object, const Value& held = {});
Value Function(std::function<Value(const Arguments&)> body, const Value& held = {});

// Python's `entries[key] = value`.
void Put(Entries& entries, const Value& key, Value value);

// Python's `list(value)`. It uses up to `max_generated` items of a generator.
Value Iterate(const Value& value, size_t max_generated = SIZE_MAX);

bool IsTrue(const Value& value);
size_t Length(const Value& value);
bool Equal(const Value& a, const Value& b);

}  // namespace lockstep::jinja
