// What a template is given, and the errors. jinja/test_against_transformers.py has real templates.
#include "worker/text/chat/conversation.h"

#include <string>

#include <absl/strings/str_cat.h>
#include <absl/strings/substitute.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/base/invalid_field.h"

namespace lockstep {
namespace {

constexpr char kHi[] = R"({"role": "user", "content": "Hi"})";

class ConversationTest : public testing::Test {
 protected:
  void Use(const std::string& source, const std::string& variables = "") {
    template_ = ChatTemplate::Load(folder_.path(), {source, variables}).value();
  }

  absl::StatusOr<std::string> Render(absl::string_view messages, absl::string_view fields = "",
                                     const MemoryCheck& check = {}) const {
    Json request = Json::parse(absl::Substitute(R"({$0$1 "messages": [$2]})", fields,
                                                fields.empty() ? "" : ",", messages));
    return RenderConversation(*template_, request, check);
  }

  void SetUp() override { Use("{{ messages | map('tojson') | join(', ') }}"); }

  TempFolder folder_;
  std::unique_ptr<ChatTemplate> template_;
};

MATCHER_P2(Blames, field, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return absl::IsInvalidArgument(status) && FieldOf(status) == field &&
         absl::StartsWith(status.message(), field) && absl::StrContains(status.message(), text);
}

TEST_F(ConversationTest, ContentIsAlwaysText) {
  for (const char* content : {"", R"(, "content": null)", R"(, "content": [])"}) {
    EXPECT_EQ(Render(absl::Substitute(R"({"role": "assistant"$0})", content)).value(),
              R"({"role": "assistant", "content": ""})");
  }
  EXPECT_EQ(Render(R"({"content": [{"type": "text", "text": "a", "cache_control": {}}, "b",
                      {"type": "refusal", "refusal": "c"}], "role": "user", "name": "Ann"})")
                .value(),
            R"({"role": "user", "content": "a\nb\nc", "name": "Ann"})");
}

TEST_F(ConversationTest, PartsAreKeptForTheRolesThatReadThem) {
  Use("{% for m in messages %}{% if m.role == 'user' %}"
      "{% for part in m.content %}({{ part.text }}){% endfor %}"
      "{% elif m.role == 'system' %}[{{ m.content[0].text }}]"
      "{% else %}<{{ m.content }}>{% endif %}{% endfor %}");
  const auto all_roles = [&](absl::string_view content) {
    return Render(absl::Substitute(R"({"role": "system", "content": $0},
        {"role": "user", "content": $0}, {"role": "assistant", "content": $0})",
                                   content));
  };
  EXPECT_EQ(all_roles(R"([{"type": "text", "text": "a"}, "b"])").value(), "[a\nb](a)(b)<a\nb>");
  EXPECT_EQ(all_roles(R"("ab")").value(), "[ab](ab)<ab>");
}

TEST_F(ConversationTest, AReplyCanBeSentBackAsItCame) {
  EXPECT_EQ(Render(R"({"content": "Hi", "refusal": null, "role": "assistant", "annotations": [],
      "audio": null, "function_call": null, "tool_calls": [], "reasoning": null, "parsed": null})")
                .value(),
            R"({"role": "assistant", "content": "Hi"})");
  EXPECT_EQ(Render(R"({"role": "assistant", "content": null, "refusal": "No."})").value(),
            R"({"role": "assistant", "content": "No."})");
  EXPECT_EQ(Render(R"({"role": "assistant", "reasoning": "Hm"})").value(),
            R"({"role": "assistant", "content": "", "reasoning_content": "Hm", )"
            R"("thinking": "Hm", "reasoning": "Hm"})");
}

TEST_F(ConversationTest, ArgumentsBecomeAnObject) {
  Use("{{ messages[0].tool_calls }}");
  for (const auto& [given, seen] :
       {std::pair{R"("{\"b\": 1, \"a\": [2.0]}")", "{'b': 1, 'a': [2.0]}"},
        {R"({"a": 1})", "{'a': 1}"},
        {R"("")", "{}"},
        {R"("null")", "{}"},
        {"null", "{}"}}) {
    EXPECT_EQ(
        Render(absl::Substitute(R"({"role": "assistant", "tool_calls": [{"index": 0,
                  "function": {"arguments": $0, "name": "f"}, "id": "c"}]})",
                                given))
            .value(),
        absl::Substitute(
            "[{'id': 'c', 'type': 'function', 'function': {'name': 'f', 'arguments': $0}}]", seen));
  }
}

TEST_F(ConversationTest, ADeveloperIsTheSystemUnlessTheTemplateKnowsOne) {
  const char* message = R"({"role": "developer", "content": "a"})";
  EXPECT_EQ(Render(message).value(), R"({"role": "system", "content": "a"})");
  Use("{{ messages[0].role == 'developer' }}");
  EXPECT_EQ(Render(message).value(), "True");
}

TEST_F(ConversationTest, Variables) {
  Use("{{ add_generation_prompt, tools, documents, a }}{{ reasoning_effort }}", R"({"a": 1})");
  EXPECT_EQ(
      Render(kHi, R"("tools": [], "documents": null, "chat_template_kwargs": {"a": null})").value(),
      "(True, None, None, 1)");
  EXPECT_EQ(Render(kHi, R"("add_generation_prompt": false, "reasoning_effort": "low",
                           "documents": [{}], "tools": [{"function": {"name": "f"}}])")
                .value(),
            "(False, [{'function': {'name': 'f'}, 'type': 'function'}], [{}], 1)low");
  EXPECT_EQ(Render(kHi, R"("reasoning_effort": "low", "chat_template_kwargs":
                           {"a": 2, "reasoning_effort": "high", "add_generation_prompt": false})")
                .value(),
            "(False, None, None, 2)high");
}

TEST_F(ConversationTest, OtherFieldsStayInTheRequest) {
  Json request = Json::parse(absl::Substitute(R"({"n": 2, "messages": [$0]})", kHi));
  ASSERT_OK(RenderConversation(*template_, request));
  EXPECT_EQ(request.dump(), R"({"n":2,"messages":null})");
}

TEST_F(ConversationTest, TheFinalMessageCanBeContinued) {
  const char* message = R"({"role": "assistant", "content": "One,\u00a0 "})";
  const char* option = R"("continue_final_message": true)";
  Use("{{ add_generation_prompt }}:{{ messages[-1].content }}<end>");
  EXPECT_EQ(Render(message, option).value(), "False:One,\u00a0 ");
  Use("{{ messages[-1].content | trim }}<end>");
  EXPECT_EQ(Render(message, option).value(), "One,");
  EXPECT_THAT(Render(message, absl::StrCat(option, R"(, "add_generation_prompt": true)")),
              Blames("continue_final_message", "cannot both be true"));
  Use("Nothing");
  EXPECT_THAT(Render(message, option), Blames("continue_final_message", "does not show"));
}

struct Fault {
  std::string text;
  std::string field;
  std::string error;
};

TEST_F(ConversationTest, AFaultInAMessageNamesItsField) {
  const auto call = [](absl::string_view arguments) {
    return absl::Substitute(R"("tool_calls": [{"function": {"name": "f", "arguments": $0}}])",
                            arguments);
  };
  const std::string arguments = "tool_calls[0].function.arguments";
  for (const auto& [text, field, error] : std::vector<Fault>{
           {R"("role": null)", "role", "is missing"},
           {R"("role": "")", "role", "is empty"},
           {R"("content": 1)", "content", "a string or a list of parts, not a JSON number"},
           {R"("content": [1])", "content[0]", "must be an object"},
           {R"("content": [{"text": "a"}])", "content[0].type", "is missing"},
           {R"("content": ["a", {"type": "text"}])", "content[1].text", "is missing"},
           {R"("content": [{"type": "image_url"}])", "content[0].type", "not supported"},
           {R"("content": [{"type": "input_audio"}])", "content[0].type", "not supported"},
           {R"("content": [{"type": "file"}])", "content[0].type", "not supported"},
           {R"("audio": {"id": "a"})", "audio", "not supported"},
           {R"("function_call": {})", "function_call", "send tool_calls"},
           {R"("name": 1)", "name", "must be a string"},
           {R"("tool_call_id": 1)", "tool_call_id", "must be a string"},
           {R"("reasoning": {})", "reasoning", "must be a string"},
           {R"("tool_calls": {})", "tool_calls", "must be a list"},
           {R"("tool_calls": [{"type": "custom"}])", "tool_calls[0].type", "not supported"},
           {R"("tool_calls": [{}])", "tool_calls[0].function", "must be an object"},
           {call(R"("{\"a\": ")"), arguments, "is not valid JSON"},
           {call(R"("[]")"), arguments, "not a JSON array"},
           {call('"' + std::string(100'000, '[') + '"'), arguments, "nested more than 64"}}) {
    EXPECT_THAT(Render(absl::Substitute(R"($0, {"role": "user", $1})", kHi, text)),
                Blames("messages[1]." + field, error));
  }
  EXPECT_THAT(Render("1"), Blames("messages[0]", "must be an object"));
  EXPECT_THAT(Render(""), Blames("messages", "is empty"));
  Use("{{ raise_exception('Roles must alternate') }}");
  EXPECT_THAT(Render(kHi), Blames("messages", "messages: chat template: Roles must alternate"));
}

TEST_F(ConversationTest, AFaultElsewhereNamesItsField) {
  for (const auto& [text, field, error] : std::vector<Fault>{
           {R"("tools": {})", "tools", "must be a list"},
           {R"("tools": ["f"])", "tools[0]", "must be an object"},
           {R"("tools": [{"type": "web_search"}])", "tools[0].type", "not supported"},
           {R"("tools": [{"function": {"name": ""}}])", "tools[0].function.name", "not empty"},
           {R"("tools": [{"function": {"name": "f", "description": 1}}])",
            "tools[0].function.description", "must be a string"},
           {R"("tools": [{"function": {"name": "f", "parameters": "{}"}}])",
            "tools[0].function.parameters", "must be an object"},
           {R"("documents": ["a"])", "documents[0]", "must be an object"},
           {R"("add_generation_prompt": 1)", "add_generation_prompt", "true or false"},
           {R"("reasoning_effort": {})", "reasoning_effort", "must be a string"},
           {R"("chat_template_kwargs": [])", "chat_template_kwargs", "must be an object"},
           {R"("chat_template_kwargs": {"tools": []})", "chat_template_kwargs.tools",
            "not allowed"},
           {R"("chat_template_kwargs": {"messages": []})", "chat_template_kwargs.messages",
            "not allowed"}}) {
    EXPECT_THAT(Render(kHi, text), Blames(field, error));
  }
}

TEST_F(ConversationTest, TheNumberOfMessagesIsLimited) {
  Use("{{ messages | length }}");
  const auto render = [&](size_t count) {
    Json request = {{"messages", Json(count, Json::parse(kHi))}};
    return RenderConversation(*template_, request);
  };
  EXPECT_EQ(render(kMaxChatMessages).value(), "16384");
  EXPECT_THAT(render(kMaxChatMessages + 1), Blames("messages", "the most allowed is 16384"));
}

TEST_F(ConversationTest, TheMemoryCheckCanRefuseAtAnyPoint) {
  const char* message = R"({"role": "assistant", "content": ["a"], "reasoning": "b",
      "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": [1]}"}}]})";
  for (int num_allowed = 0;; ++num_allowed) {
    int left = num_allowed;
    size_t last_bytes = 0;
    const auto text = Render(message, "", [&](size_t bytes) {
      EXPECT_GT(bytes, std::exchange(last_bytes, bytes));
      return left-- > 0 ? absl::OkStatus() : absl::ResourceExhaustedError("full");
    });
    ASSERT_EQ(text.ok(), left >= 0);
    if (text.ok()) {
      EXPECT_GT(num_allowed, 3);
      break;
    }
    ASSERT_EQ(text.status(), absl::ResourceExhaustedError("messages: full"));
  }
}

}  // namespace
}  // namespace lockstep
