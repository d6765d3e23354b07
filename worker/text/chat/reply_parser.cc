// Every decision is made a byte at a time, so it cannot depend on where the text was cut, and text
// that was held back is never searched again.
#include "worker/text/chat/reply_parser.h"

#include <cstdint>
#include <optional>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "worker/text/chat/reply_call_scanner.h"

namespace lockstep {
namespace {

// No marker has its first byte anywhere else, so a failed match never hides the start of another.
constexpr absl::string_view kThink = "<think>";
constexpr absl::string_view kEndThink = "</think>";
constexpr absl::string_view kToolCall = "<tool_call>";
constexpr absl::string_view kEndToolCall = "</tool_call>";
constexpr absl::string_view kPythonTag = "<|python_tag|>";
constexpr absl::string_view kToolCalls = "[TOOL_CALLS]";

absl::string_view CallMarker(ToolFormat format) {
  if (format == ToolFormat::kHermes) return kToolCall;
  return format == ToolFormat::kMistral ? kToolCalls : kPythonTag;
}

// Whether `held` and then `c` are the start of `marker`.
bool Continues(absl::string_view marker, absl::string_view held, char c) {
  return held.size() < marker.size() && marker[held.size()] == c && absl::StartsWith(marker, held);
}

// Passes text on without the white space that touches a marker, but for that which keeps two
// stretches of text apart.
class Trimmer {
 public:
  void Put(char c, std::string& out) {
    if (absl::ascii_isspace(c)) {
      space_ += c;
      return;
    }
    if (has_text_ || !after_marker_) out += space_;
    out += c;
    space_.clear();
    has_text_ = true;
    after_marker_ = false;
  }

  void Release(std::string& held, std::string& out) {
    for (const char c : held) Put(c, out);
    held.clear();
  }

  void PassMarker() {
    space_.clear();
    after_marker_ = true;
  }

  void Flush(std::string& out) {
    if (!after_marker_) out += space_;
    space_.clear();
  }

  size_t held_bytes() const { return space_.size(); }

 private:
  std::string space_;
  bool has_text_ = false;
  bool after_marker_ = false;
};

// Splits what follows the reasoning into content and calls.
class AnswerParser {
 public:
  AnswerParser(ToolFormat format, bool single_call)
      : format_(format),
        single_call_(single_call),
        call_may_start_(format == ToolFormat::kLlama3Json) {}

  void PassMarker() { content_.PassMarker(); }

  void Take(char c, ReplyDelta& delta) {
    if (format_ == ToolFormat::kNone) {
      content_.Put(c, delta.content);
      content_.Flush(delta.content);  // No marker can follow, so nothing need wait.
    } else if (scanner_) {
      TakeInCall(*scanner_, c, delta);
    } else if (call_may_start_) {
      TakeBeforeCall(c, delta);
    } else {
      TakeInContent(c, delta);
    }
  }

  void Flush(ReplyDelta& delta) {
    if (announced_) held_.clear();  // The rest of a call's own syntax.
    content_.Release(held_, delta.content);
    content_.Flush(delta.content);
    scanner_.reset();
  }

  size_t held_bytes() const {
    return held_.size() + content_.held_bytes() + (scanner_ ? scanner_->held_bytes() : 0);
  }

 private:
  void TakeInContent(char c, ReplyDelta& delta) {
    const absl::string_view opener = CallMarker(format_);
    const absl::string_view closer = in_block_ ? kEndToolCall : "";
    if (!Continues(opener, held_, c) && !Continues(closer, held_, c)) {
      content_.Release(held_, delta.content);
      if (c != opener[0]) return content_.Put(c, delta.content);
    }
    held_ += c;
    if (held_ == opener) {
      call_may_start_ = is_marked_ = true;
      after_call_ = in_block_ = in_list_ = false;
    } else if (held_ == closer) {
      held_.clear();
      content_.PassMarker();
      in_block_ = false;
    }
  }

  void TakeBeforeCall(char c, ReplyDelta& delta) {
    const bool opens_mistral = format_ == ToolFormat::kMistral && !after_call_ && !in_list_;
    if (absl::ascii_isspace(c) || (opens_mistral && c == '[')) {
      held_ += c;
      in_list_ |= c == '[';
    } else if (after_call_ && in_list_ && (c == ',' || c == ']')) {
      call_may_start_ = c == ',';
      held_.clear();
    } else if (after_call_ && format_ == ToolFormat::kLlama3Json && c == ';') {
      held_.clear();
    } else if (c == '{' || opens_mistral) {
      using enum CallScanner::Form;
      const CallScanner::Form object = is_marked_ ? kMarkedObject : kBareObject;
      TakeInCall(scanner_.emplace(c == '{' ? object : kNameFirst), c, delta);
    } else {
      ResumeContent(c, delta);
    }
  }

  void TakeInCall(CallScanner& scanner, char c, ReplyDelta& delta) {
    const CallScanner::Step step = scanner.Take(c);
    if (step == CallScanner::Step::kRefused) return ResumeContent(c, delta);
    held_ += c;
    if (scanner.is_call()) Report(scanner, delta);
    if (step == CallScanner::Step::kDone) {
      held_.clear();
      scanner_.reset();
      announced_ = false;
      after_call_ = true;
      is_marked_ = in_block_ || in_list_;
    }
  }

  void Report(CallScanner& scanner, ReplyDelta& delta) {
    const std::string arguments = scanner.TakeArguments();
    if (arguments.empty()) return;
    held_.clear();
    const bool is_new = !std::exchange(announced_, true);
    if (is_new) {
      ++num_calls_;
      content_.PassMarker();
      in_block_ = format_ == ToolFormat::kHermes;
    }
    if (single_call_ && num_calls_ > 1) return;
    if (is_new || delta.tool_calls.empty()) {
      delta.tool_calls.push_back({.index = num_calls_ - 1, .name = is_new ? scanner.name() : ""});
    }
    delta.tool_calls.back().arguments += arguments;
  }

  // What is held is no call, or no more of one.
  void ResumeContent(char c, ReplyDelta& delta) {
    scanner_.reset();
    call_may_start_ = announced_ = false;
    content_.Release(held_, delta.content);
    TakeInContent(c, delta);
  }

  const ToolFormat format_;
  const bool single_call_;
  Trimmer content_;
  std::string held_;  // Content, unless it turns out to be a marker or a call.
  std::optional<CallScanner> scanner_;
  int num_calls_ = 0;
  bool call_may_start_;      // After a marker or a call, and at the start of a reply of Llama's.
  bool is_marked_ = false;   // A marker has said that the next object is a call.
  bool after_call_ = false;  // There has been a call since the last marker.
  bool in_block_ = false;    // Hermes's closing marker is still to come.
  bool in_list_ = false;     // Of Mistral's calls.
  bool announced_ = false;   // The scanner's call has had its first delta.
};

}  // namespace

// Takes the reasoning off the front of the reply.
class ReplyParser::Machine {
 public:
  explicit Machine(const Options& options)
      : answer_(options.format.tools, options.single_call),
        phase_(options.format.reasoning == ReasoningFormat::kNone ? kAnswer : kStart),
        unmarked_phase_(options.starts_in_reasoning ? kReasoning : kAnswer) {
    reasoning_.PassMarker();
  }

  void Take(char c, ReplyDelta& delta) {
    if (phase_ == kAnswer) return answer_.Take(c, delta);
    if (phase_ == kReasoning) return TakeInReasoning(c, delta);
    if (held_.empty() && absl::ascii_isspace(c)) {
      leading_space_ += c;
    } else if (!Continues(kThink, held_, c)) {
      StartUnmarked(delta);
      Take(c, delta);
    } else if ((held_ += c) == kThink) {
      held_.clear();
      leading_space_.clear();
      phase_ = kReasoning;
    }
  }

  void Flush(ReplyDelta& delta) {
    if (phase_ == kStart) StartUnmarked(delta);
    reasoning_.Release(held_, delta.reasoning);
    reasoning_.Flush(delta.reasoning);
    answer_.Flush(delta);
  }

  size_t held_bytes() const {
    return leading_space_.size() + held_.size() + reasoning_.held_bytes() + answer_.held_bytes();
  }

 private:
  enum Phase : uint8_t { kStart, kReasoning, kAnswer };

  void StartUnmarked(ReplyDelta& delta) {
    phase_ = unmarked_phase_;
    for (const char c : std::exchange(leading_space_, {}) + std::exchange(held_, {})) {
      Take(c, delta);
    }
  }

  void TakeInReasoning(char c, ReplyDelta& delta) {
    if (!Continues(kEndThink, held_, c)) {
      reasoning_.Release(held_, delta.reasoning);
      if (c != kEndThink[0]) return reasoning_.Put(c, delta.reasoning);
    }
    if ((held_ += c) != kEndThink) return;
    held_.clear();
    reasoning_.PassMarker();
    answer_.PassMarker();
    phase_ = kAnswer;
  }

  AnswerParser answer_;
  Trimmer reasoning_;
  std::string leading_space_;
  std::string held_;  // The start of a marker.
  Phase phase_;
  const Phase unmarked_phase_;  // Of a reply that does not open with <think>.
};

ReplyParser::ReplyParser(Options options) : machine_(std::make_unique<Machine>(options)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

ReplyDelta ReplyParser::Push(absl::string_view text) {
  ReplyDelta delta;
  for (const char c : text) machine_->Take(c, delta);
  return delta;
}

ReplyDelta ReplyParser::Flush() {
  ReplyDelta delta;
  machine_->Flush(delta);
  return delta;
}

size_t ReplyParser::held_bytes() const { return machine_->held_bytes(); }

std::vector<absl::string_view> Markers(ReplyFormat format) {
  std::vector<absl::string_view> markers;
  if (format.tools == ToolFormat::kHermes) markers = {kToolCall, kEndToolCall};
  if (format.tools == ToolFormat::kLlama3Json) markers = {kPythonTag};
  if (format.tools == ToolFormat::kMistral) markers = {kToolCalls, "[CALL_ID]", "[ARGS]"};
  if (format.reasoning == ReasoningFormat::kThink) {
    markers.push_back(kThink);
    markers.push_back(kEndThink);
  }
  return markers;
}

// Only the prompt's last marker of any kind counts: a <think> that a user typed has the end of
// that turn after it.
bool EndsInReasoning(absl::string_view prompt, ReasoningFormat format) {
  const size_t last = prompt.find_last_of("<[");
  return format == ReasoningFormat::kThink && last != absl::string_view::npos &&
         absl::StartsWith(prompt.substr(last), kThink);
}

}  // namespace lockstep
