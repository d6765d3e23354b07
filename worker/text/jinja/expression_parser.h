#pragma once

#include <utility>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/text/jinja/lexer.h"
#include "worker/text/jinja/syntax.h"

namespace lockstep::jinja {

// A cursor over tokens that reads expressions by recursive descent. The statement parser drives it.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const;
  const Token& Next();
  bool At(absl::string_view spelling) const { return Peek().spelling == spelling; }
  bool Accept(absl::string_view spelling);
  void Expect(absl::string_view spelling);
  Expression ExpectName();
  [[noreturn]] void FailExpecting(absl::string_view what) const;

  // Steps through a list that ends with `close`: false once that is taken.
  bool NextItem(absl::string_view close, bool is_first);

  // From the loosest binding to the tightest. A `for` or an `if` tag takes no inline `if`.
  Expression ParseTuple(bool with_conditional = true);
  Expression ParseConditional();

  // One filter, whose `|` has been taken.
  Expression ParseFilter(Expression subject);

  // A node on the current line, within the limit on nesting.
  Expression Node(Expression::Kind kind, std::vector<Expression> operands = {},
                  Value value = {}) const;

  // Counts blocks too.
  int& depth() { return depth_; }

 private:
  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseArithmetic(int min_precedence);
  Expression ParseFiltered();
  Expression ParseTest(Expression subject);
  Expression ParseUnary();
  Expression ParsePostfix(Expression subject);
  Expression ParseSubscript(Expression subject);
  Expression ParsePrimary();

  // Adds the arguments in brackets, if there are any, to `subject`.
  std::vector<Expression> ParseArguments(Expression subject);

  const std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

// A braced list would copy each subtree, which is quadratic in a chain of operators.
template <typename... Expressions>
std::vector<Expression> Operands(Expressions... expressions) {
  std::vector<Expression> operands;
  (operands.push_back(std::move(expressions)), ...);
  return operands;
}

}  // namespace lockstep::jinja
