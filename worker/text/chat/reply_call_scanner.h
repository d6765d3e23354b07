#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

namespace lockstep {

// Reads what may be one tool call, a byte at a time. It follows strings and brackets to find where
// the arguments end, and passes them on as the model wrote them, even if they are not valid JSON.
class CallScanner {
 public:
  enum class Form : uint8_t {
    kMarkedObject,  // {"name": "f", "arguments": {...}} after a marker: the name alone will do.
    kBareObject,    // The same with no marker, so that only both keys make it a call.
    kNameFirst,     // f[ARGS]{...}
  };

  enum class Step : uint8_t {
    kMore,
    kDone,     // The byte was the last of a call.
    kRefused,  // The byte cannot come here. It was not taken, and no more may be offered.
  };

  explicit CallScanner(Form form);

  Step Take(char c);

  // Once true it stays so, and the name is final.
  bool is_call() const { return has_arguments_ && !name_.empty(); }
  const std::string& name() const { return name_; }

  // What has come since the last time.
  std::string TakeArguments() { return std::exchange(arguments_, {}); }

  size_t held_bytes() const { return token_.size() + arguments_.size(); }

 private:
  enum class State : uint8_t {
    kHeader,
    kBeforeObject,
    kBeforeKey,
    kBeforeColon,
    kBeforeValue,
    kInToken,
    kAfterValue,
  };

  // What the key or value that is being read is for.
  enum class Token : uint8_t { kKey, kName, kArguments, kEncodedArguments, kOther };

  Step TakeInHeader(char c);
  Step TakeInToken(char c);
  Step BeginToken(Token token, char c);
  Step BeginValue(char c);
  Step EndToken();
  Step EndObject();

  Form form_;
  State state_;
  Token token_kind_ = Token::kKey;
  std::string token_;
  std::string key_;
  size_t depth_ = 0;  // Of brackets within the token.
  bool in_string_ = false;
  bool escaped_ = false;

  std::string name_;
  std::string arguments_;
  bool has_arguments_ = false;
};

}  // namespace lockstep
