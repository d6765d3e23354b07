// Jinja's tests: the names after `is`.
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/print.h"

namespace lockstep::jinja {
namespace {

template <Kind... kKinds>
Value IsKind(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return Bool((subject.is(kKinds) || ...));
}

template <Kind... kKinds>
Value IsNotKind(const Value& subject, const Arguments& arguments) {
  return Bool(!IsTrue(IsKind<kKinds...>(subject, arguments)));
}

template <bool kValue>
Value IsBool(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return Bool(subject.IsSameAs(Bool(kValue)));
}

template <Operator kOperator>
Value Compares(const Value& subject, const Arguments& arguments) {
  return Apply(kOperator, subject, arguments.Bind({{"other"}})[0]);
}

template <int kRemainder>
Value HasParity(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return Bool(Equal(Apply(Operator::kModulo, subject, Int(2)), Int(kRemainder)));
}

Value IsDivisibleBy(const Value& subject, const Arguments& arguments) {
  return Bool(Equal(Apply(Operator::kModulo, subject, arguments.Bind({{"num"}})[0]), Int(0)));
}

Value IsSameAs(const Value& subject, const Arguments& arguments) {
  return Bool(subject.IsSameAs(arguments.Bind({{"other"}})[0]));
}

Value IsLowerCase(const Value& subject, const Arguments& arguments) {
  return CallMethod(ToString(subject), "islower", arguments);
}

Value IsUpperCase(const Value& subject, const Arguments& arguments) {
  return CallMethod(ToString(subject), "isupper", arguments);
}

using enum Kind;

// Jinja asks only whether Python's type has the methods, and that of undefined has nearly all.
constexpr NamedBuiltin kTests[] = {
    {"defined", IsNotKind<kUndefined>},
    {"undefined", IsKind<kUndefined>},
    {"none", IsKind<kNone>},
    {"string", IsKind<kString, kMarkup>},
    {"mapping", IsKind<kDict>},
    {"iterable", IsNotKind<kNone, kBool, kInt, kFloat, kNamespace, kObject>},
    {"sequence", IsKind<kUndefined, kString, kMarkup, kList, kTuple, kRange, kDict>},
    {"callable", IsKind<kUndefined, kObject>},
    {"escaped", IsKind<kMarkup>},
    {"boolean", IsKind<kBool>},
    {"integer", IsKind<kInt>},
    {"float", IsKind<kFloat>},
    {"number", IsKind<kBool, kInt, kFloat>},
    {"true", IsBool<true>},
    {"false", IsBool<false>},
    {"even", HasParity<0>},
    {"odd", HasParity<1>},
    {"divisibleby", IsDivisibleBy},
    {"lower", IsLowerCase},
    {"upper", IsUpperCase},
    {"sameas", IsSameAs},
    {"in", Compares<Operator::kIn>},
    {"==", Compares<Operator::kEqual>},
    {"eq", Compares<Operator::kEqual>},
    {"equalto", Compares<Operator::kEqual>},
    {"!=", Compares<Operator::kNotEqual>},
    {"ne", Compares<Operator::kNotEqual>},
    {"<", Compares<Operator::kLess>},
    {"lt", Compares<Operator::kLess>},
    {"lessthan", Compares<Operator::kLess>},
    {"<=", Compares<Operator::kLessOrEqual>},
    {"le", Compares<Operator::kLessOrEqual>},
    {">", Compares<Operator::kGreater>},
    {"gt", Compares<Operator::kGreater>},
    {"greaterthan", Compares<Operator::kGreater>},
    {">=", Compares<Operator::kGreaterOrEqual>},
    {"ge", Compares<Operator::kGreaterOrEqual>},
};

}  // namespace

Builtin FindTest(absl::string_view name) {
  for (const NamedBuiltin& test : kTests) {
    if (test.name == name) return test.function;
  }
  Fail("unknown test '", name, "'");
}

}  // namespace lockstep::jinja
