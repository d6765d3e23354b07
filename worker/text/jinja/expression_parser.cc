#include "worker/text/jinja/expression_parser.h"

#include <algorithm>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/error.h"

namespace lockstep::jinja {
namespace {

struct Infix {
  absl::string_view spelling;
  Operator op;
  int precedence;
};

constexpr int kComparisonPrecedence = 0;

// All group from the left, even **.
constexpr Infix kInfixes[] = {
    {"==", Operator::kEqual, 0},      {"!=", Operator::kNotEqual, 0},
    {"<", Operator::kLess, 0},        {"<=", Operator::kLessOrEqual, 0},
    {">", Operator::kGreater, 0},     {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},         {"not", Operator::kNotIn, 0},
    {"+", Operator::kAdd, 1},         {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2}, {"*", Operator::kMultiply, 3},
    {"/", Operator::kDivide, 3},      {"//", Operator::kFloorDivide, 3},
    {"%", Operator::kModulo, 3},      {"**", Operator::kPower, 4},
};

const Infix* FindInfix(const Token& token, int min_precedence) {
  for (const Infix& infix : kInfixes) {
    if (infix.spelling == token.spelling && infix.precedence >= min_precedence) return &infix;
  }
  return nullptr;
}

// Some filters take the name of another filter or of a test: an unknown one fails now.
void CheckNamedBuiltin(absl::string_view filter, const std::vector<Expression>& operands) {
  const auto check = [&](size_t index, Builtin (*find)(absl::string_view)) {
    if (index < operands.size() && operands[index].kind == Expression::kLiteral) {
      find(operands[index].value.text());
    }
  };
  if (filter == "map") check(1, FindFilter);
  if (filter == "select" || filter == "reject") check(1, FindTest);
  if (filter == "selectattr" || filter == "rejectattr") check(2, FindTest);
}

// So does a call of what Python's Jinja has and we lack. Any other name may be a macro's.
void CheckCallee(const Expression& callee) {
  if (callee.kind == Expression::kAttribute) CheckMethod(callee.value.text());
  if (callee.kind != Expression::kName) return;
  const std::string& name = callee.value.text();
  if (name == "cycler" || name == "joiner" || name == "lipsum") Fail(name, "() is not supported");
}

}  // namespace

const Token& ExpressionParser::Peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::Next() {
  const Token& token = Peek();
  ++position_;
  return token;
}

bool ExpressionParser::Accept(absl::string_view spelling) {
  if (!At(spelling)) return false;
  Next();
  return true;
}

void ExpressionParser::Expect(absl::string_view spelling) {
  if (!Accept(spelling)) FailExpecting(absl::StrCat("'", spelling, "'"));
}

Expression ExpressionParser::ExpectName() {
  if (Peek().kind != Token::kName) FailExpecting("a name");
  return Node(Expression::kName, {}, String(Next().spelling));
}

void ExpressionParser::FailExpecting(absl::string_view what) const {
  if (Peek().spelling.empty()) Fail("expected ", what, ", not this ", Peek().value.type_name());
  Fail("expected ", what, ", not '", Peek().spelling, "'");
}

bool ExpressionParser::NextItem(absl::string_view close, bool is_first) {
  if (!is_first && !At(close) && !Accept(",")) FailExpecting(absl::StrCat("',' or '", close, "'"));
  return !Accept(close);
}

Expression ExpressionParser::Node(Expression::Kind kind, std::vector<Expression> operands,
                                  Value value) const {
  int height = 0;
  for (const Expression& operand : operands) height = std::max(height, operand.height + 1);
  if (height > kMaxSyntaxDepth)
    Fail("nested deeper than the limit of ", kMaxSyntaxDepth, " levels");
  const int line = tokens_[std::min(position_, tokens_.size()) - 1].line;
  return {kind, line, height, std::move(operands), std::move(value)};
}

Expression ExpressionParser::ParseTuple(bool with_conditional) {
  std::vector<Expression> items;
  do {
    if (!items.empty() && (At(")") || At("}}") || At("%}"))) break;
    items.push_back(with_conditional ? ParseConditional() : ParseOr());
    if (items.size() == 1 && !At(",")) return std::move(items[0]);
  } while (Accept(","));
  return Node(Expression::kTuple, std::move(items));
}

Expression ExpressionParser::ParseConditional() {
  const Descent descent(depth_, kMaxSyntaxDepth);
  Expression result = ParseOr();
  while (Accept("if")) {
    std::vector<Expression> operands = Operands(std::move(result), ParseOr());
    operands.push_back(Accept("else") ? ParseConditional() : Expression());
    result = Node(Expression::kConditional, std::move(operands));
  }
  return result;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  while (Accept("or")) left = Node(Expression::kOr, Operands(std::move(left), ParseAnd()));
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  while (Accept("and")) left = Node(Expression::kAnd, Operands(std::move(left), ParseNot()));
  return left;
}

Expression ExpressionParser::ParseNot() {
  if (!Accept("not")) return ParseComparison();
  const Descent descent(depth_, kMaxSyntaxDepth);
  return Node(Expression::kNot, Operands(ParseNot()));
}

Expression ExpressionParser::ParseComparison() {
  std::vector<Expression> operands = Operands(ParseArithmetic(kComparisonPrecedence + 1));
  std::vector<Operator> operators;
  while (const Infix* infix = FindInfix(Peek(), kComparisonPrecedence)) {
    if (Next().spelling == "not") Expect("in");
    operators.push_back(infix->op);
    operands.push_back(ParseArithmetic(kComparisonPrecedence + 1));
  }
  if (operators.empty()) return std::move(operands[0]);
  Expression comparison = Node(Expression::kComparison, std::move(operands));
  comparison.operators = std::move(operators);
  return comparison;
}

Expression ExpressionParser::ParseArithmetic(int min_precedence) {
  Expression left = ParseFiltered();
  while (const Infix* infix = FindInfix(Peek(), min_precedence)) {
    Next();
    Expression right = ParseArithmetic(infix->precedence + 1);
    left = Node(Expression::kBinary, Operands(std::move(left), std::move(right)));
    left.operators = {infix->op};
  }
  return left;
}

Expression ExpressionParser::ParseFiltered() {
  Expression subject = ParseUnary();
  while (true) {
    if (Accept("|")) {
      subject = ParseFilter(std::move(subject));
    } else if (Accept("is")) {
      subject = ParseTest(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::ParseFilter(Expression subject) {
  if (Peek().kind != Token::kName) FailExpecting("the name of a filter");
  const Builtin builtin = FindFilter(Peek().spelling);
  const std::string& name = Next().spelling;
  Expression filter = Node(Expression::kBuiltin, ParseArguments(std::move(subject)));
  CheckNamedBuiltin(name, filter.operands);
  filter.builtin = builtin;
  return filter;
}

Expression ExpressionParser::ParseTest(Expression subject) {
  const bool negated = Accept("not");
  if (Peek().kind != Token::kName) FailExpecting("the name of a test");
  const Builtin builtin = FindTest(Peek().spelling);
  Next();
  // One argument needs no brackets: `x is divisibleby 3`.
  const bool has_bare_argument =
      Peek().kind == Token::kLiteral || At("[") || At("{") ||
      (Peek().kind == Token::kName && !At("else") && !At("or") && !At("and"));
  Expression test =
      Node(Expression::kBuiltin, has_bare_argument
                                     ? Operands(std::move(subject), ParsePostfix(ParsePrimary()))
                                     : ParseArguments(std::move(subject)));
  test.builtin = builtin;
  if (negated) return Node(Expression::kNot, Operands(std::move(test)));
  return test;
}

Expression ExpressionParser::ParseUnary() {
  if (!At("-") && !At("+")) return ParsePostfix(ParsePrimary());
  const Descent descent(depth_, kMaxSyntaxDepth);
  const bool is_plus = Next().spelling == "+";
  Expression negated = Node(Expression::kNegate, Operands(ParseUnary()));
  if (is_plus) return Node(Expression::kNegate, Operands(std::move(negated)));
  return negated;
}

Expression ExpressionParser::ParsePostfix(Expression subject) {
  while (true) {
    if (At("(")) {
      CheckCallee(subject);
      subject = Node(Expression::kCall, ParseArguments(std::move(subject)));
    } else if (Accept("[")) {
      subject = ParseSubscript(std::move(subject));
    } else if (!Accept(".")) {
      return subject;
    } else if (Peek().value.is(Kind::kInt)) {
      subject = Node(Expression::kItem, Operands(std::move(subject), ParsePrimary()));
    } else {
      subject = Node(Expression::kAttribute, Operands(std::move(subject)), ExpectName().value);
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression subject) {
  const auto parse_bound = [&] {
    return At(":") || At("]") ? Node(Expression::kLiteral, {}, None()) : ParseConditional();
  };
  if (At("]")) FailExpecting("an index");
  std::vector<Expression> operands = Operands(std::move(subject), parse_bound());
  const bool is_slice = At(":");
  while (is_slice && operands.size() < 4) {
    if (!At("]")) Expect(":");
    operands.push_back(parse_bound());
  }
  Expect("]");
  return Node(is_slice ? Expression::kSlice : Expression::kItem, std::move(operands));
}

Expression ExpressionParser::ParsePrimary() {
  const auto literal = [&](Value value) {
    return Node(Expression::kLiteral, {}, std::move(value));
  };
  if (Accept("true") || Accept("True")) return literal(Bool(true));
  if (Accept("false") || Accept("False")) return literal(Bool(false));
  if (Accept("none") || Accept("None")) return literal(None());
  if (Peek().kind == Token::kName) return ExpectName();
  if (Peek().value.is_number()) return literal(Next().value);
  if (Peek().kind == Token::kLiteral) {
    std::string text;
    while (Peek().value.is_string()) text += Next().value.text();
    return literal(String(std::move(text)));
  }
  std::vector<Expression> items;
  if (Accept("[")) {
    while (NextItem("]", items.empty())) items.push_back(ParseConditional());
    return Node(Expression::kList, std::move(items));
  }
  if (Accept("{")) {
    while (NextItem("}", items.empty())) {
      items.push_back(ParseConditional());
      Expect(":");
      items.push_back(ParseConditional());
    }
    return Node(Expression::kDict, std::move(items));
  }
  if (!Accept("(")) FailExpecting("an expression");
  Expression inner = At(")") ? Node(Expression::kTuple) : ParseTuple();
  Expect(")");
  return inner;
}

std::vector<Expression> ExpressionParser::ParseArguments(Expression subject) {
  std::vector<Expression> operands = Operands(std::move(subject));
  if (!Accept("(")) return operands;
  while (NextItem(")", operands.size() == 1)) {
    if (At("*") || At("**")) {
      const Value stars = String(Next().spelling);
      operands.push_back(Node(Expression::kSpread, Operands(ParseConditional()), stars));
    } else if (Peek(1).spelling == "=") {
      const Value name = ExpectName().value;
      Next();
      operands.push_back(Node(Expression::kKeyword, Operands(ParseConditional()), name));
    } else {
      const bool follows_name = operands.size() > 1 && operands.back().kind == Expression::kKeyword;
      if (follows_name) FailExpecting("a named argument");
      operands.push_back(ParseConditional());
    }
  }
  return operands;
}

}  // namespace lockstep::jinja
