#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/text/chat/reply_format.h"

namespace lockstep {

struct ToolCallDelta {
  int index = 0;
  std::string name;       // Whole, in a call's first delta and in no other.
  std::string arguments;  // The next piece of a JSON object's text.
};

struct ReplyDelta {
  std::string reasoning;
  std::string content;
  std::vector<ToolCallDelta> tool_calls;
};

// Splits a reply into reasoning, content and tool calls as its text comes. However the text is cut
// into pieces, the deltas join to the same parts. None is taken back, and each is valid UTF-8.
//
// Reasoning counts only at the start of a reply. White space around markers is dropped, and a reply
// with none is content, unchanged. A call is announced once its name is known and its arguments
// have begun; text that stops short of that is content, marker and all. Arguments are as the model
// wrote them, so they are unfinished if the reply is.
class ReplyParser {
 public:
  struct Options {
    ReplyFormat format;
    bool starts_in_reasoning = false;
    bool single_call = false;  // Calls after the first are dropped.
  };

  explicit ReplyParser(Options options);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // `text` is valid UTF-8.
  ReplyDelta Push(absl::string_view text);

  // What is still held when the reply ends.
  ReplyDelta Flush();

  // Of text that it has not released yet.
  size_t held_bytes() const;

 private:
  class Machine;

  std::unique_ptr<Machine> machine_;
};

// The strings that the parser looks for. Some are special tokens, which must then not be skipped.
std::vector<absl::string_view> Markers(ReplyFormat format);

// Whether a rendered prompt leaves the model inside its reasoning.
bool EndsInReasoning(absl::string_view prompt, ReasoningFormat format);

}  // namespace lockstep
