#include "worker/text/chat/reply_call_scanner.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "worker/base/json.h"

namespace lockstep {
namespace {

// Past this, what follows Mistral's marker is prose, and is held back no longer.
constexpr size_t kMaxHeaderBytes = 256;

// The text of a JSON string, or "" if `token` is anything else.
std::string Unquote(const std::string& token) {
  if (!token.starts_with('"')) return "";
  const absl::StatusOr<Json> text = ParseJson(token, "a string");
  return text.ok() ? text->get<std::string>() : "";
}

// The f of `f`, `f[ARGS]` or `f[CALL_ID]id[ARGS]`, or "".
absl::string_view NameInHeader(absl::string_view header) {
  header = absl::StripSuffix(absl::StripAsciiWhitespace(header), "[ARGS]");
  header = absl::StripAsciiWhitespace(header.substr(0, header.find("[CALL_ID]")));
  return header.find_first_of(" \t\r\n[]\"") == absl::string_view::npos ? header : "";
}

}  // namespace

CallScanner::CallScanner(Form form)
    : form_(form), state_(form == Form::kNameFirst ? State::kHeader : State::kBeforeObject) {}

CallScanner::Step CallScanner::Take(char c) {
  const auto expect = [&](char wanted, State next) {
    state_ = next;
    return c == wanted ? Step::kMore : Step::kRefused;
  };
  if (state_ == State::kHeader) return TakeInHeader(c);
  if (state_ == State::kInToken) return TakeInToken(c);
  if (absl::ascii_isspace(c)) return Step::kMore;
  switch (state_) {
    case State::kBeforeObject:
      return expect('{', State::kBeforeKey);
    case State::kBeforeKey:
      if (c == '}') return EndObject();
      return c == '"' ? BeginToken(Token::kKey, c) : Step::kRefused;
    case State::kBeforeColon:
      return expect(':', State::kBeforeValue);
    case State::kBeforeValue:
      return BeginValue(c);
    default:
      return c == '}' ? EndObject() : expect(',', State::kBeforeKey);
  }
}

CallScanner::Step CallScanner::TakeInHeader(char c) {
  if (c != '{') {
    token_ += c;
    return token_.size() <= kMaxHeaderBytes ? Step::kMore : Step::kRefused;
  }
  name_ = std::string(NameInHeader(token_));
  if (name_.empty()) return Step::kRefused;
  has_arguments_ = true;
  return BeginToken(Token::kArguments, c);
}

CallScanner::Step CallScanner::BeginValue(char c) {
  if (key_ == R"("name")" && name_.empty()) return BeginToken(Token::kName, c);
  const bool is_arguments = key_ == R"("arguments")" || key_ == R"("parameters")";
  if (!is_arguments || has_arguments_) return BeginToken(Token::kOther, c);
  has_arguments_ = c == '{';
  return BeginToken(has_arguments_ ? Token::kArguments : Token::kEncodedArguments, c);
}

CallScanner::Step CallScanner::BeginToken(Token token, char c) {
  state_ = State::kInToken;
  token_kind_ = token;
  token_.clear();
  return TakeInToken(c);
}

CallScanner::Step CallScanner::TakeInToken(char c) {
  std::string& text = token_kind_ == Token::kArguments ? arguments_ : token_;
  if (in_string_) {
    text += c;
    in_string_ = escaped_ || c != '"';
    escaped_ = !escaped_ && c == '\\';
    return in_string_ || depth_ > 0 ? Step::kMore : EndToken();
  }
  if (c == '<') return Step::kRefused;  // A marker: the model left a bracket open.
  const bool closes = c == '}' || c == ']';
  if (depth_ == 0 && (closes || c == ',' || absl::ascii_isspace(c))) {  // After a number or a word.
    return EndToken() == Step::kRefused ? Step::kRefused : Take(c);
  }
  text += c;
  in_string_ = c == '"';
  if (c == '{' || c == '[') ++depth_;
  return closes && --depth_ == 0 ? EndToken() : Step::kMore;
}

CallScanner::Step CallScanner::EndToken() {
  state_ = token_kind_ == Token::kKey ? State::kBeforeColon : State::kAfterValue;
  switch (token_kind_) {
    case Token::kKey:
      key_ = token_;
      break;
    case Token::kName:
      name_ = Unquote(token_);
      if (name_.empty()) return Step::kRefused;
      break;
    case Token::kArguments:
      if (form_ == Form::kNameFirst) return Step::kDone;
      break;
    case Token::kEncodedArguments:  // Some models write the object as a string, as the API does.
      arguments_ = token_ == "null" ? "{}" : Unquote(token_);
      has_arguments_ = arguments_.starts_with('{');
      if (!has_arguments_) return Step::kRefused;
      break;
    case Token::kOther:
      break;
  }
  return Step::kMore;
}

CallScanner::Step CallScanner::EndObject() {
  if (!has_arguments_ && form_ == Form::kMarkedObject) {
    arguments_ = "{}";
    has_arguments_ = true;
  }
  return is_call() ? Step::kDone : Step::kRefused;
}

}  // namespace lockstep
