#include "worker/text/jinja/evaluator.h"

#include <algorithm>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/loop.h"
#include "worker/text/jinja/print.h"

namespace lockstep::jinja {
namespace {

// Variables. `set` writes to the innermost scope, and each turn of a loop has a fresh one. Scopes
// live on the stack: a macro cannot outlive its own, since a namespace will not hold it.
class Scope {
 public:
  explicit Scope(const Scope* parent) : parent_(parent) {}

  Value Get(const Value& name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      const size_t index = scope->IndexOf(name.text());
      if (index < scope->variables_.size()) return scope->variables_[index].second;
    }
    return Undefined(name);
  }

  // `name` must outlive this scope.
  void Set(absl::string_view name, Value value) {
    const size_t index = IndexOf(name);
    if (index == variables_.size()) variables_.emplace_back(name, Value());
    variables_[index].second = std::move(value);
  }

 private:
  size_t IndexOf(absl::string_view name) const {
    size_t index = 0;
    while (index < variables_.size() && variables_[index].first != name) ++index;
    Spend(index / 8 + (index + 1) * (name.size() / 64));
    return index;
  }

  const Scope* const parent_;
  std::vector<std::pair<absl::string_view, Value>> variables_;
};

enum class Flow : uint8_t { kNext, kBreak, kContinue };

class Evaluator {
 public:
  std::string Run(const Block& block, Scope& scope) {
    try {
      TextBuilder out;
      Execute(block, scope, out);
      return out.Take();
    } catch (Error& error) {
      error.line = line_;
      throw;
    }
  }

 private:
  Flow Execute(const Block& block, Scope& scope, TextBuilder& out) {
    const Descent descent(depth_, kMaxEvaluationDepth);
    for (const Statement& statement : block) {
      if (const Flow flow = Execute(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow Execute(const Statement& statement, Scope& scope, TextBuilder& out) {
    line_ = statement.line;
    switch (statement.kind) {
      case Statement::kPrint:
        Print(Evaluate(statement.value, scope), out);
        break;
      case Statement::kIf:
        for (const Statement& branch : statement.body) {
          if (IsTrue(Evaluate(branch.condition, scope))) return Execute(branch, scope, out);
        }
        return Execute(statement.otherwise, scope, out);
      case Statement::kBranch:
        return Execute(statement.body, scope, out);
      case Statement::kFor:
        return ExecuteFor(statement, scope, out);
      case Statement::kSet:
        Assign(statement.target, Evaluate(statement.value, scope), scope);
        break;
      case Statement::kCapture:
        return ExecuteCapture(statement, scope, out);
      case Statement::kWith: {
        Scope inner(&scope);
        Assign(statement.target, Evaluate(statement.value, scope), inner);
        return Execute(statement.body, inner, out);
      }
      case Statement::kMacro:
        Assign(statement.target, MakeMacro(statement, scope), scope);
        break;
      case Statement::kCall: {
        const Value macro = Evaluate(statement.value.operands[0], scope);
        Arguments arguments = EvaluateArguments(statement.value, scope);
        Put(arguments.named, String("caller"), MakeMacro(statement, scope));
        out << macro.object().Call(arguments).text();
        break;
      }
      case Statement::kBreak:
        return Flow::kBreak;
      case Statement::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow ExecuteFor(const Statement& statement, const Scope& scope, TextBuilder& out) {
    std::function<bool(const Value&)> accepts;
    if (statement.condition.kind != Expression::kAbsent) {
      accepts = [&](const Value& item) {
        Scope inner(&scope);
        Assign(statement.target, item, inner);
        return IsTrue(Evaluate(statement.condition, inner));
      };
    }
    const Value iterable = Evaluate(statement.value, scope);
    const Value loop = Wrap(std::make_unique<Loop>(iterable, std::move(accepts)), iterable);
    bool finished_a_turn = false;  // Jinja runs `else` even after turns that were cut short.
    while (const std::optional<Value> item = static_cast<Loop&>(loop.object()).Advance()) {
      Scope inner(&scope);
      inner.Set("loop", loop);
      Assign(statement.target, *item, inner);
      const Flow flow = Execute(statement.body, inner, out);
      if (flow == Flow::kBreak) break;
      finished_a_turn |= flow == Flow::kNext;
    }
    Scope inner(&scope);
    return finished_a_turn ? Flow::kNext : Execute(statement.otherwise, inner, out);
  }

  Flow ExecuteCapture(const Statement& statement, Scope& scope, TextBuilder& out) {
    Scope inner(&scope);
    TextBuilder text;
    if (const Flow flow = Execute(statement.body, inner, text); flow != Flow::kNext) return flow;
    inner.Set(kCapturedText, String(text.Take()));
    const Value filtered = Evaluate(statement.value, inner);
    if (statement.target.kind == Expression::kAbsent) {
      out << filtered.text();
    } else {
      Assign(statement.target, filtered, scope);
    }
    return Flow::kNext;
  }

  static void Assign(const Expression& target, const Value& value, Scope& scope) {
    Spend(1);
    if (target.kind == Expression::kName) return scope.Set(target.value.text(), value);
    if (target.kind == Expression::kAttribute) {
      return scope.Get(target.operands[0].value).SetAttribute(target.value, value);
    }
    const Value list = Iterate(value);
    if (Length(list) != target.operands.size()) {
      Fail("cannot unpack ", Length(list), " values into ", target.operands.size());
    }
    for (size_t i = 0; i < Length(list); ++i) Assign(target.operands[i], list.items()[i], scope);
  }

  Value MakeMacro(const Statement& macro, const Scope& home) {
    return Function([this, &macro, &home](const Arguments& arguments) {
      const int calling_line = line_;
      Scope scope(&home);
      BindParameters(macro, arguments, scope);
      TextBuilder out;
      Execute(macro.body, scope, out);
      line_ = calling_line;
      return String(out.Take());
    });
  }

  void BindParameters(const Statement& macro, const Arguments& arguments, Scope& scope) {
    Entries named = arguments.named;
    const auto take_named = [&](const Value& name) -> std::optional<Value> {
      const auto entry = std::find_if(named.begin(), named.end(),
                                      [&](const auto& other) { return Equal(other.first, name); });
      if (entry == named.end()) return std::nullopt;
      Value value = entry->second;
      named.erase(entry);
      return value;
    };
    auto next = arguments.positional.begin();
    for (const Expression& parameter : macro.parameters) {
      std::optional<Value> value =
          next != arguments.positional.end() ? *next++ : take_named(parameter.value);
      if (!value && parameter.operands[0].kind != Expression::kAbsent) {
        value = Evaluate(parameter.operands[0], scope);
      }
      scope.Set(parameter.value.text(), value.value_or(Undefined(parameter.value)));
    }
    if (macro.takes_caller) {
      const Value name = String("caller");
      scope.Set("caller", take_named(name).value_or(Undefined(name)));
    }
    if (macro.takes_varargs) {
      scope.Set("varargs", List({next, arguments.positional.end()}, Kind::kTuple));
    } else if (next != arguments.positional.end()) {
      Fail("the macro takes at most ", macro.parameters.size(), " arguments");
    }
    if (macro.takes_kwargs) {
      scope.Set("kwargs", Dict(std::move(named)));
    } else if (!named.empty()) {
      Fail("unexpected argument '", named[0].first.text(), "'");
    }
  }

  Value Evaluate(const Expression& expression, const Scope& scope) {
    const Descent descent(depth_, kMaxEvaluationDepth);
    Spend(1);
    if (expression.kind != Expression::kAbsent) line_ = expression.line;
    const auto operand = [&](size_t i) { return Evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Expression::kAbsent:
      case Expression::kLiteral:
        return expression.value;
      case Expression::kName:
        return scope.Get(expression.value);
      case Expression::kList:
      case Expression::kTuple:
      case Expression::kDict:
      case Expression::kItem:
      case Expression::kSlice:
        return Combine(expression, scope);
      case Expression::kAttribute:
        return GetAttribute(operand(0), expression.value);
      case Expression::kCall:
      case Expression::kBuiltin: {
        const Value first = operand(0);
        const Arguments arguments = EvaluateArguments(expression, scope);
        return expression.builtin != nullptr ? expression.builtin(first, arguments)
                                             : first.object().Call(arguments);
      }
      case Expression::kKeyword:
      case Expression::kSpread:
        return operand(0);
      case Expression::kNegate:
        return Negate(operand(0));
      case Expression::kNot:
        return Bool(!IsTrue(operand(0)));
      case Expression::kAnd:
      case Expression::kOr: {
        const Value left = operand(0);
        return IsTrue(left) == (expression.kind == Expression::kOr) ? left : operand(1);
      }
      case Expression::kBinary: {
        const Value left = operand(0);
        return Apply(expression.operators[0], left, operand(1));
      }
      case Expression::kComparison:
        return Bool(Compare(expression, scope));
      case Expression::kConditional:
        return operand(IsTrue(operand(1)) ? 0 : 2);
    }
    __builtin_unreachable();
  }

  // The expressions that need all their operands, in order.
  Value Combine(const Expression& expression, const Scope& scope) {
    Reservation memory;  // An operand may recurse while the others wait.
    memory.Grow(expression.operands.size() * sizeof(Value));
    Values values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands)
      values.push_back(Evaluate(operand, scope));
    switch (expression.kind) {
      case Expression::kItem:
        return GetItem(values[0], values[1]);
      case Expression::kSlice:
        return Slice(values[0], values[1], values[2], values[3]);
      case Expression::kDict: {
        Entries entries;
        for (size_t i = 0; i < values.size(); i += 2) Put(entries, values[i], values[i + 1]);
        return Dict(std::move(entries));
      }
      default:
        return List(std::move(values),
                    expression.kind == Expression::kList ? Kind::kList : Kind::kTuple);
    }
  }

  bool Compare(const Expression& chain, const Scope& scope) {
    Value left = Evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      Value right = Evaluate(chain.operands[i + 1], scope);
      if (!IsTrue(Apply(chain.operators[i], left, right))) return false;
      left = std::move(right);
    }
    return true;
  }

  Arguments EvaluateArguments(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (size_t i = 1; i < call.operands.size(); ++i) {
      const Expression& argument = call.operands[i];
      Value value = Evaluate(argument, scope);
      if (argument.kind == Expression::kKeyword) {
        Put(arguments.named, argument.value, std::move(value));
      } else if (argument.kind != Expression::kSpread) {
        arguments.positional.push_back(std::move(value));
      } else if (argument.value.text() == "*") {
        const Value list = Iterate(value);
        Spend(Length(list));
        arguments.positional.insert(arguments.positional.end(), list.begin(), list.end());
      } else {
        for (const auto& [name, item] : value.entries()) Put(arguments.named, name, item);
      }
      if (arguments.positional.size() + arguments.named.size() > kMaxArguments) {
        Fail("a call has more than the limit of ", kMaxArguments, " arguments");
      }
    }
    return arguments;
  }

  int depth_ = 0;
  int line_ = 0;  // Of the node last entered, for errors.
};

}  // namespace

std::string Evaluate(const Program& program, const Entries& variables) {
  Scope scope(nullptr);
  for (const auto& [name, value] : variables) scope.Set(name.text(), value);
  for (const Value& name : program.hidden_names) scope.Set(name.text(), Undefined(name));
  return Evaluator().Run(program.body, scope);
}

}  // namespace lockstep::jinja
