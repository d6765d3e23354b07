#include "worker/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/format.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

bool IsListOrTuple(const Value& value) { return value.is(Kind::kList) || value.is(Kind::kTuple); }

[[noreturn]] void FailOperands(absl::string_view verb, const Value& a, const Value& b) {
  if (a.is(Kind::kUndefined)) a.FailExpecting("an operand");
  if (b.is(Kind::kUndefined)) b.FailExpecting("an operand");
  Fail("cannot ", verb, " ", a.type_name(), " and ", b.type_name());
}

// Results stay well inside Integer, so that sums, negations and quotients cannot overflow.
Value CheckedInt(Integer value, bool overflowed = false) {
  constexpr Integer kBound = Integer{1} << 120;
  if (overflowed || value >= kBound || value <= -kBound) Fail("an integer is too large");
  return Int(value);
}

Value Product(Integer a, Integer b) {
  Integer product;
  const bool overflowed = __builtin_mul_overflow(a, b, &product);
  return CheckedInt(product, overflowed);
}

Value Add(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return CheckedInt(a.integer() + b.integer());
  if (a.is_number() && b.is_number()) return Float(a.number() + b.number());
  if (a.is(Kind::kString) && b.is(Kind::kString)) return String(a.text() + b.text());
  if (a.is_string() && b.is_string()) {
    return String(EscapeHtml(a).text() + EscapeHtml(b).text(), Kind::kMarkup);
  }
  if (!IsListOrTuple(a) || a.kind() != b.kind()) FailOperands("add", a, b);
  Values items = a.items();
  items.insert(items.end(), b.begin(), b.end());
  return List(std::move(items), a.kind());
}

Value Repeat(const Value& value, int64_t count) {
  if (value.is_string()) {
    TextBuilder out;
    for (int64_t i = 0; i < count; ++i) out << value.text();
    return String(out.Take(), value.kind());
  }
  Values items;
  Reservation memory;
  for (int64_t i = 0; i < count; ++i) {
    memory.Grow(Length(value) * sizeof(Value));
    items.insert(items.end(), value.begin(), value.end());
  }
  return List(std::move(items), value.kind());
}

Value Multiply(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return Product(a.integer(), b.integer());
  if (a.is_number() && b.is_number()) return Float(a.number() * b.number());
  if (b.is_integer() && (a.is_string() || IsListOrTuple(a))) return Repeat(a, b.index());
  if (a.is_integer() && (b.is_string() || IsListOrTuple(b))) return Repeat(b, a.index());
  FailOperands("multiply", a, b);
}

// Quotients round down, and a remainder takes the sign of the divisor.
Value Divide(Operator op, const Value& a, const Value& b) {
  const double x = a.number();
  const double y = b.number();
  if (y == 0) Fail("division by zero");
  if (op == Operator::kDivide) return Float(x / y);
  if (a.is_integer() && b.is_integer()) {
    const Integer remainder = (a.integer() % b.integer() + b.integer()) % b.integer();
    return Int(op == Operator::kModulo ? remainder : (a.integer() - remainder) / b.integer());
  }
  double remainder = std::fmod(x, y);
  if (remainder != 0 && (remainder < 0) != (y < 0)) remainder += y;
  return Float(op == Operator::kModulo ? std::copysign(remainder, y)
                                       : std::copysign(std::round((x - remainder) / y), x / y));
}

Value Power(const Value& base, const Value& exponent) {
  if (!base.is_integer() || !exponent.is_integer() || exponent.integer() < 0) {
    const double power = std::pow(base.number(), exponent.number());
    if (!std::isfinite(power)) Fail("a power is out of range");
    return Float(power);
  }
  Value power = Int(1);
  for (int64_t i = exponent.index(); i > 0; --i) {
    Spend(1);
    power = Product(power.integer(), base.integer());
  }
  return power;
}

bool Contains(const Value& container, const Value& item) {
  if (container.is_string()) return Find(container.text(), item.text()) != std::string::npos;
  if (container.is(Kind::kDict)) {
    if (item.is(Kind::kList) || item.is(Kind::kDict)) item.FailExpecting("a key");
    return container.Lookup(item) != nullptr;
  }
  const Value list = Iterate(container);
  return std::any_of(list.begin(), list.end(), [&](const Value& x) { return Equal(x, item); });
}

std::optional<Value> FindItem(const Value& value, const Value& key) {
  if (value.is(Kind::kDict) || value.is(Kind::kNamespace)) {
    if (const Value* item = value.Lookup(key)) return *item;
  } else if (key.is_integer() && (value.is_string() || value.is_indexed())) {
    const auto size = static_cast<int64_t>(Length(value));
    const int64_t index = key.index() < 0 ? key.index() + size : key.index();
    if (index < 0 || index >= size) return std::nullopt;
    return value.is_string() ? Slice(value, Int(index), Int(index + 1), None())
                             : value.items()[index];
  }
  return std::nullopt;
}

std::optional<Value> FindAttribute(const Value& value, const Value& name) {
  if (value.is(Kind::kUndefined)) value.FailExpecting("something to look into");
  if (!name.is_string()) return std::nullopt;
  if (value.is(Kind::kObject)) return value.object().Attribute(name);
  return BindMethod(value, name);
}

}  // namespace

Value Apply(Operator op, const Value& a, const Value& b) {
  Spend(1);
  switch (op) {
    case Operator::kAdd:
      return Add(a, b);
    case Operator::kSubtract:
      if (!a.is_number() || !b.is_number()) FailOperands("subtract", a, b);
      return Add(a, Negate(b));
    case Operator::kMultiply:
      return Multiply(a, b);
    case Operator::kModulo:
      if (a.is(Kind::kString)) return FormatPercent(a.text(), b);
      [[fallthrough]];
    case Operator::kDivide:
    case Operator::kFloorDivide:
      return Divide(op, a, b);
    case Operator::kPower:
      return Power(a, b);
    case Operator::kConcatenate:
      return String(ToString(a).text() + ToString(b).text());
    case Operator::kEqual:
      return Bool(Equal(a, b));
    case Operator::kNotEqual:
      return Bool(!Equal(a, b));
    case Operator::kLess:
      return Bool(Less(a, b));
    case Operator::kLessOrEqual:
      return Bool(Less(a, b) || Equal(a, b));
    case Operator::kGreater:
      return Bool(Less(b, a));
    case Operator::kGreaterOrEqual:
      return Bool(Less(b, a) || Equal(a, b));
    case Operator::kIn:
      return Bool(Contains(b, a));
    case Operator::kNotIn:
      return Bool(!Contains(b, a));
  }
  __builtin_unreachable();
}

Value Negate(const Value& value) {
  return value.is_integer() ? Int(-value.integer()) : Float(-value.number());
}

bool Less(const Value& a, const Value& b) {
  Spend(1);
  if (a.is_integer() && b.is_integer()) return a.integer() < b.integer();
  if (a.is_number() && b.is_number()) return a.number() < b.number();
  if (a.is_string() && b.is_string()) {
    SpendOnBytes(std::min(a.text().size(), b.text().size()));
    return a.text() < b.text();  // UTF-8 sorts by code point.
  }
  if (!IsListOrTuple(a) || a.kind() != b.kind()) FailOperands("compare", a, b);
  const auto [x, y] = std::mismatch(a.begin(), a.end(), b.begin(), b.end(), Equal);
  return y != b.end() && (x == a.end() || Less(*x, *y));
}

Integer Truncate(const Value& number) {
  if (number.is_integer()) return number.integer();
  if (!(std::abs(number.number()) < 0x1p120)) Fail("an integer is too large");
  return static_cast<Integer>(number.number());
}

std::vector<size_t> SortedOrder(const Values& keys, bool reverse) {
  const auto precedes = [&](size_t i, size_t j) {
    return reverse ? Less(keys[j], keys[i]) : Less(keys[i], keys[j]);
  };
  // It keeps equal keys in order, and stays in bounds when NaN makes the order inconsistent.
  std::multiset<size_t, decltype(precedes)> order(precedes);
  for (size_t i = 0; i < keys.size(); ++i) order.insert(i);
  return {order.begin(), order.end()};
}

Value GetAttribute(const Value& value, const Value& name) {
  std::optional<Value> found = FindAttribute(value, name);
  if (!found) found = FindItem(value, name);
  return found ? *std::move(found) : Undefined(name);
}

Value GetItem(const Value& value, const Value& key) {
  Spend(1);
  std::optional<Value> found = FindItem(value, key);
  if (!found) found = FindAttribute(value, key);
  return found ? *std::move(found) : Undefined(key);
}

Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_string() && !value.is_indexed()) value.FailExpecting("a string or a list to slice");
  const auto size = static_cast<int64_t>(Length(value));
  const int64_t stride = step.is(Kind::kNone) ? 1 : step.index();
  if (stride == 0) Fail("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto place = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::kNone)) return fallback;
    return std::clamp(bound.index() + (bound.index() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = place(start, stride > 0 ? lowest : highest);
  const int64_t last = place(stop, stride > 0 ? highest : lowest);

  if (value.is_string() && stride == 1) {
    const size_t begin = CharOffset(value.text(), first);
    const size_t end = CharOffset(value.text(), std::max(first, last));
    return String(value.text().substr(begin, end - begin), value.kind());
  }
  const Value all = Iterate(value);
  Values items;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) {
    items.push_back(all.items()[i]);
  }
  if (!value.is_string()) return List(std::move(items), value.kind());
  std::string text;
  for (const Value& character : items) text += character.text();
  return String(std::move(text), value.kind());
}

}  // namespace lockstep::jinja
