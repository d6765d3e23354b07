#include "worker/text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <set>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/error.h"
#include "worker/text/jinja/expression_parser.h"

namespace lockstep::jinja {
namespace {

using Names = std::set<std::string>;

void CollectNames(const Expression& expression, Names& names) {
  if (expression.kind == Expression::kName) names.insert(expression.value.text());
  for (const Expression& operand : expression.operands) CollectNames(operand, names);
}

// The names that a statement mentions in the scope that it stands in, or in inner ones as well.
void CollectNames(const Statement& statement, bool with_inner_scopes, Names& names) {
  CollectNames(statement.value, names);
  const bool opens_scope = statement.kind == Statement::kFor || statement.kind == Statement::kWith;
  if (!opens_scope) CollectNames(statement.target, names);
  if (with_inner_scopes || statement.kind == Statement::kIf ||
      statement.kind == Statement::kBranch) {
    CollectNames(statement.condition, names);
    for (const Statement& inner : statement.body) CollectNames(inner, with_inner_scopes, names);
    for (const Statement& inner : statement.otherwise)
      CollectNames(inner, with_inner_scopes, names);
  }
}

Values FindHiddenNames(const Block& body) {
  Values hidden;
  Names mentioned;
  for (const Statement& statement : body) {
    if (statement.kind == Statement::kSet || statement.kind == Statement::kCapture) {
      CollectNames(statement.value, mentioned);
      const Expression& target = statement.target;
      if (target.kind == Expression::kName && !mentioned.contains(target.value.text())) {
        hidden.push_back(target.value);
      }
    }
    CollectNames(statement, /*with_inner_scopes=*/false, mentioned);
  }
  return hidden;
}

class Parser {
 public:
  explicit Parser(absl::string_view source) : in_(Tokenize(source)) {}

  Block Run() {
    try {
      return ParseBlock(0, {});
    } catch (Error& error) {
      if (error.line == 0) error.line = in_.Peek().line;
      throw;
    }
  }

 private:
  // Reads up to a tag named in `endings`, and stops before that name. The last of them closes the
  // statement on `opening_line`.
  Block ParseBlock(int opening_line, std::initializer_list<absl::string_view> endings) {
    const Descent descent(in_.depth(), kMaxSyntaxDepth);
    Block block;
    while (in_.Peek().kind != Token::kEnd) {
      const Token& token = in_.Next();
      Statement statement{Statement::kPrint, token.line};
      if (token.kind == Token::kText) {
        statement.value = in_.Node(Expression::kLiteral, {}, token.value);
      } else if (token.spelling == "{{") {
        statement.value = in_.ParseTuple();
        in_.Expect("}}");
      } else if (std::find(endings.begin(), endings.end(), in_.Peek().spelling) != endings.end()) {
        return block;
      } else {
        ParseStatement(statement);
        in_.Expect("%}");
      }
      block.push_back(std::move(statement));
    }
    if (endings.size() > 0) FailAt(opening_line, "this block has no '", *std::rbegin(endings), "'");
    return block;
  }

  // Reads the end of the opening tag, then a block.
  Block ParseBody(int opening_line, std::initializer_list<absl::string_view> endings) {
    in_.Accept(":");
    in_.Expect("%}");
    return ParseBlock(opening_line, endings);
  }

  void ParseBodyThrough(absl::string_view ending, Statement& statement) {
    statement.body = ParseBody(statement.line, {ending});
    in_.Next();
  }

  void ParseStatement(Statement& statement) {
    const std::string name = in_.ExpectName().value.text();
    if (name == "if") return ParseIf(statement);
    if (name == "for") return ParseFor(statement);
    if (name == "set") return ParseSet(statement);
    if (name == "with") return ParseWith(statement);
    if (name == "filter") return ParseFilterBlock(statement);
    if (name == "macro") return ParseMacro(statement);
    if (name == "call") return ParseCall(statement);
    if (name == "generation") return ParseGeneration(statement);
    if (name != "break" && name != "continue") {
      FailAt(statement.line, "unknown or misplaced statement '", name, "'");
    }
    if (!in_loop_) Fail("'", name, "' is outside a loop");
    statement.kind = name == "break" ? Statement::kBreak : Statement::kContinue;
  }

  void ParseIf(Statement& statement) {
    statement.kind = Statement::kIf;
    do {
      Statement branch{Statement::kBranch, in_.Peek().line};
      branch.condition = in_.ParseTuple(/*with_conditional=*/false);
      branch.body = ParseBody(statement.line, {"elif", "else", "endif"});
      statement.body.push_back(std::move(branch));
    } while (in_.Accept("elif"));
    if (in_.Accept("else")) statement.otherwise = ParseBody(statement.line, {"endif"});
    in_.Next();
  }

  void ParseFor(Statement& statement) {
    statement.kind = Statement::kFor;
    statement.target = ParseTarget();
    in_.Expect("in");
    statement.value = in_.ParseTuple(/*with_conditional=*/false);
    if (in_.Accept("if")) statement.condition = in_.ParseConditional();
    if (in_.At("recursive")) Fail("recursive loops are not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.body = ParseBody(statement.line, {"else", "endfor"});
    in_loop_ = was_in_loop;
    if (in_.Accept("else")) statement.otherwise = ParseBody(statement.line, {"endfor"});
    in_.Next();
  }

  void ParseSet(Statement& statement) {
    if (in_.Peek(1).spelling == ".") {
      std::vector<Expression> subject = Operands(in_.ExpectName());
      in_.Next();
      statement.target =
          in_.Node(Expression::kAttribute, std::move(subject), in_.ExpectName().value);
    } else {
      statement.target = ParseTarget();
    }
    if (in_.Accept("=")) {
      statement.kind = Statement::kSet;
      statement.value = in_.ParseTuple();
    } else {
      ParseCapture(CapturedText(), "endset", statement);
    }
  }

  void ParseFilterBlock(Statement& statement) {
    ParseCapture(in_.ParseFilter(CapturedText()), "endfilter", statement);
  }

  Expression CapturedText() const { return in_.Node(Expression::kName, {}, String(kCapturedText)); }

  void ParseCapture(Expression text, absl::string_view ending, Statement& statement) {
    statement.kind = Statement::kCapture;
    while (in_.Accept("|")) text = in_.ParseFilter(std::move(text));
    statement.value = std::move(text);
    ParseBodyThrough(ending, statement);
  }

  void ParseWith(Statement& statement) {
    statement.kind = Statement::kWith;
    std::vector<Expression> targets;
    std::vector<Expression> values;
    while (!in_.At("%}")) {
      if (!targets.empty()) in_.Expect(",");
      targets.push_back(ParseTarget());
      in_.Expect("=");
      values.push_back(in_.ParseConditional());
    }
    statement.target = in_.Node(Expression::kTuple, std::move(targets));
    statement.value = in_.Node(Expression::kTuple, std::move(values));
    ParseBodyThrough("endwith", statement);
  }

  // It marks the assistant's text for training. Here it is only a scope.
  void ParseGeneration(Statement& statement) {
    statement.kind = Statement::kWith;
    statement.target = statement.value = in_.Node(Expression::kTuple);
    ParseFunctionBody("endgeneration", statement);
  }

  void ParseMacro(Statement& statement) {
    statement.kind = Statement::kMacro;
    statement.target = in_.ExpectName();
    ParseParameters(statement);
    ParseFunctionBody("endmacro", statement);
  }

  void ParseCall(Statement& statement) {
    statement.kind = Statement::kCall;
    if (in_.At("(")) ParseParameters(statement);
    statement.value = in_.ParseConditional();
    if (statement.value.kind != Expression::kCall) Fail("'call' needs a call of a macro");
    ParseFunctionBody("endcall", statement);
  }

  void ParseParameters(Statement& statement) {
    in_.Expect("(");
    while (in_.NextItem(")", statement.parameters.empty())) {
      const Value name = in_.ExpectName().value;
      Expression fallback = in_.Accept("=") ? in_.ParseConditional() : Expression();
      statement.parameters.push_back(
          in_.Node(Expression::kKeyword, Operands(std::move(fallback)), name));
    }
  }

  void ParseFunctionBody(absl::string_view ending, Statement& statement) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    ParseBodyThrough(ending, statement);
    in_loop_ = was_in_loop;
    Names names;
    CollectNames(statement, /*with_inner_scopes=*/true, names);
    for (const Expression& parameter : statement.parameters) names.erase(parameter.value.text());
    statement.takes_varargs = names.contains("varargs");
    statement.takes_kwargs = names.contains("kwargs");
    statement.takes_caller = names.contains("caller");
  }

  // A name, or a tuple of targets.
  Expression ParseTarget() {
    const Descent descent(in_.depth(), kMaxSyntaxDepth);
    std::vector<Expression> targets;
    do {
      if (!targets.empty() && in_.At(")")) break;
      const bool is_nested = in_.Accept("(");
      targets.push_back(is_nested ? ParseTarget() : in_.ExpectName());
      if (is_nested) in_.Expect(")");
      if (targets.size() == 1 && !in_.At(",")) return std::move(targets[0]);
    } while (in_.Accept(","));
    return in_.Node(Expression::kTuple, std::move(targets));
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Program ParseProgram(absl::string_view source) {
  Program program{Parser(source).Run()};
  program.hidden_names = FindHiddenNames(program.body);
  return program;
}

}  // namespace lockstep::jinja
