// The tree of a parsed template.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

struct Expression {
  // Each comment lists the operands.
  enum Kind : uint8_t {
    kAbsent,       // An optional part that was left out.
    kLiteral,      // None: see `value`.
    kName,         // None: `value` is the name.
    kList,         // Items.
    kTuple,        // Items.
    kDict,         // Key, value, key, value...
    kAttribute,    // Subject; `value` is the name.
    kItem,         // Subject, key.
    kSlice,        // Subject, start, stop, step.
    kCall,         // Function, arguments.
    kBuiltin,      // Subject, arguments: a filter or a test.
    kKeyword,      // An argument; `value` is its name.
    kSpread,       // The argument of *list or **dict; `value` is the stars.
    kNegate,       // Number.
    kNot,          // Condition.
    kAnd,          // Left, right.
    kOr,           // Left, right.
    kBinary,       // Left, right.
    kComparison,   // One more than `operators`: a < b <= c.
    kConditional,  // Result, condition, alternative.
  };

  Kind kind = kAbsent;
  int line = 0;
  int height = 0;
  std::vector<Expression> operands;
  Value value;
  std::vector<Operator> operators;
  Builtin builtin = nullptr;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum Kind : uint8_t {
    kPrint,    // {{ value }}, or text
    kIf,       // The first statement of `body` whose condition holds, else `otherwise`
    kBranch,   // if condition, body
    kFor,      // for target in value if condition, body, else otherwise
    kSet,      // set target = value
    kCapture,  // set target, body; `value` filters the text, which is printed if there is no target
    kWith,     // with target = value, body
    kMacro,    // macro target(parameters), body
    kCall,     // call(parameters) value, body
    kBreak,    // break
    kContinue,  // continue
  };

  Kind kind;
  int line;
  Expression target;
  Expression value;
  Expression condition;
  Block body;
  Block otherwise;

  // Of a macro or a call block: keyword expressions, whose operands are the defaults.
  std::vector<Expression> parameters;
  // Python lets it take extra arguments if its body mentions `varargs`, `kwargs` or `caller`.
  bool takes_varargs = false;
  bool takes_kwargs = false;
  bool takes_caller = false;
};

// The variable through which the filters of a kCapture read its text. No template can spell it.
inline constexpr char kCapturedText[] = "<captured>";

struct Program {
  Block body;
  // Variables that the top level sets before it reads them. Jinja hides the caller's from the
  // start, so even a loop or a macro that runs earlier finds them undefined.
  Values hidden_names;
};

}  // namespace lockstep::jinja
