#include "worker/text/chat/template_traits.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/substitute.h>

#include "worker/base/status.h"
#include "worker/text/chat/reply_parser.h"
#include "worker/text/jinja/template.h"

namespace lockstep {
namespace {

// Words that begin with Zz are in no template's own text. Mistral wants ids of nine characters.
constexpr absl::string_view kTools = R"([{"type": "function", "function": {
    "name": "ZzFunction", "description": "A trial.", "parameters": {"type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}}}])";
constexpr absl::string_view kCalls = R"([{"id": "a1b2c3d4e", "type": "function",
    "function": {"name": "ZzFunction", "arguments": {"key": "ZzValue"}}}])";

constexpr absl::string_view kString = R"("ZzFirst")";
constexpr absl::string_view kParts = R"([{"type": "text", "text": "ZzFirst"},
    {"type": "text", "text": "ZzSecond", "note": "ZzNoText"}])";

bool Shows(const absl::StatusOr<std::string>& text, absl::string_view word) {
  return text.ok() && absl::StrContains(*text, word);
}

// Whether the parser for `format` reads kCalls back.
bool ReadsCall(ToolFormat format, absl::string_view reply) {
  const ReplyDelta delta = ReplyParser({.format = {.tools = format}}).Push(reply);
  if (delta.tool_calls.size() != 1) return false;
  const ToolCallDelta& call = delta.tool_calls[0];
  return call.name == "ZzFunction" &&
         absl::StrReplaceAll(call.arguments, {{" ", ""}, {"\n", ""}}) == R"({"key":"ZzValue"})";
}

class Examiner {
 public:
  Examiner(const TrialRenderer& render, bool needs_tools)
      : render_(render), needs_tools_(needs_tools) {}

  absl::Status Run(TemplateTraits& traits) {
    ExamineRole("user", traits);
    wraps_text_ = traits.roles_needing_parts.contains("user");
    const absl::Status plain = Chat(User()).status();
    if (!plain.ok() && !jinja::WasRaised(plain)) {
      return WithContext("it cannot render a chat of one turn", plain);
    }
    for (const char* role : {"system", "assistant", "tool"}) ExamineRole(role, traits);
    if (traits.knows_developer_role) ExamineRole("developer", traits);
    traits.reply_format.tools = FindToolFormat();
    return absl::OkStatus();
  }

 private:
  std::string Text(absl::string_view text) const {
    return absl::Substitute(wraps_text_ ? R"([{"type": "text", "text": "$0"}])" : R"("$0")", text);
  }

  std::string User() const {
    return absl::Substitute(R"({"role": "user", "content": $0})", Text("ZzQuestion"));
  }

  std::string UserAndCall() const {
    return absl::Substitute(R"($0, {"role": "assistant", "content": $1, "tool_calls": $2})", User(),
                            Text(""), kCalls);
  }

  absl::StatusOr<std::string> Chat(absl::string_view messages, bool with_tools = false,
                                   bool add_generation_prompt = true) const {
    return render_(absl::Substitute(
        R"({"messages": [$0], "tools": $1, "add_generation_prompt": $2})", messages,
        with_tools || needs_tools_ ? kTools : "null", add_generation_prompt));
  }

  // A chat that has a message of `role` where one belongs.
  absl::StatusOr<std::string> ChatWith(absl::string_view role, absl::string_view content) const {
    const std::string fields = absl::Substitute(R"("role": "$0", "content": $1)", role, content);
    if (role == "user") return Chat(absl::Substitute("{$0}", fields));
    if (role == "assistant") return Chat(absl::Substitute("$0, {$1}, $0", User(), fields));
    if (role != "tool") return Chat(absl::Substitute("{$0}, $1", fields, User()));
    return Chat(absl::Substitute(R"($0, {$1, "name": "ZzFunction", "tool_call_id": "a1b2c3d4e"})",
                                 UserAndCall(), fields),
                /*with_tools=*/true);
  }

  void ExamineRole(const char* role, TemplateTraits& traits) const {
    const absl::StatusOr<std::string> parts = ChatWith(role, kParts);
    if (!Shows(parts, "ZzFirst") || Shows(parts, "ZzNoText")) return;  // Lost, or printed as data.
    if (Shows(parts, "ZzSecond")) traits.roles_reading_parts.insert(role);
    if (!Shows(ChatWith(role, kString), "ZzFirst")) traits.roles_needing_parts.insert(role);
  }

  ToolFormat FindToolFormat() const {
    const absl::StatusOr<std::string> prompt = Chat(User(), /*with_tools=*/true);
    const absl::StatusOr<std::string> whole =
        Chat(UserAndCall(), /*with_tools=*/true, /*add_generation_prompt=*/false);
    if (!prompt.ok()) return ToolFormat::kNone;
    if (!Shows(whole, "ZzValue")) {  // It writes no calls, but may tell the model how to.
      const bool asks_for_hermes = Shows(prompt, "ZzFunction") && Shows(prompt, "<tool_call>\n{");
      return asks_for_hermes ? ToolFormat::kHermes : ToolFormat::kNone;
    }
    // A prompt may end in words, such as <think>, that a past turn lacks.
    const size_t start = whole->starts_with(*prompt) ? prompt->size() : whole->rfind("ZzQuestion");
    const absl::string_view reply = absl::ClippedSubstr(*whole, start);
    using enum ToolFormat;
    for (const ToolFormat format : {kHermes, kMistral, kLlama3Json}) {
      if (ReadsCall(format, reply)) return format;
    }
    return kNone;
  }

  const TrialRenderer& render_;
  const bool needs_tools_;
  bool wraps_text_ = false;
};

}  // namespace

absl::StatusOr<TemplateTraits> FindTraits(absl::string_view source, const TrialRenderer& render,
                                          bool needs_tools) {
  TemplateTraits traits;
  traits.knows_developer_role =
      absl::StrContains(source, "'developer'") || absl::StrContains(source, "\"developer\"");
  if (absl::StrContains(source, "<think>") || absl::StrContains(source, "</think>")) {
    traits.reply_format.reasoning = ReasoningFormat::kThink;
  }
  RETURN_IF_ERROR(Examiner(render, needs_tools).Run(traits));
  return traits;
}

}  // namespace lockstep
