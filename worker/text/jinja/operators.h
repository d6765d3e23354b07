// Python's operators, with the lookup rules of Jinja's sandbox.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value Apply(Operator op, const Value& a, const Value& b);
Value Negate(const Value& value);
bool Less(const Value& a, const Value& b);

// Python's `int(number)`.
Integer Truncate(const Value& number);

// The indices of `keys` in a stable sort.
std::vector<size_t> SortedOrder(const Values& keys, bool reverse = false);

// `value.name` tries a method first and then an item; `value[key]` the other way round. Either is
// undefined if there is neither, and fails if `value` itself is undefined.
Value GetAttribute(const Value& value, const Value& name);
Value GetItem(const Value& value, const Value& key);

// `value[start:stop:step]`, with none for a part left out.
Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace lockstep::jinja
