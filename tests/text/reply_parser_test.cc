#include "worker/text/chat/reply_parser.h"

#include <random>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/substitute.h>
#include <gmock/gmock.h>

#include "tests/text/reply_parts.h"

namespace lockstep {
namespace {

using Options = ReplyParser::Options;

constexpr Options kHermes{.format = {ToolFormat::kHermes, ReasoningFormat::kThink}};
constexpr Options kLlama{.format = {ToolFormat::kLlama3Json}};
constexpr Options kMistral{.format = {ToolFormat::kMistral}};

// Whole, and a character at a time.
void Expect(const Options& options, absl::string_view text, const ReplyParts& parts) {
  EXPECT_EQ(ParseWhole(options, text), parts) << text;
  EXPECT_EQ(ParseInPieces(options, text, [] { return 1; }), parts) << text;
}

void ExpectContent(const Options& options, const std::string& text) {
  Expect(options, text, {.content = text});
}

TEST(ReplyParserTest, AReplyWithoutMarkersIsUnchanged) {
  for (const Options& options : {Options{}, kHermes, kLlama, kMistral}) {
    for (const char* text : {"", " \n", "\n  a < b, [c] {d} <th 日本 \n", "<tool", "[TOOL", "<|"}) {
      ExpectContent(options, text);
    }
  }
  ExpectContent({}, R"(<think>a</think><tool_call>{"name": "f"}</tool_call>)");
}

TEST(ReplyParserTest, Reasoning) {
  Expect(kHermes, "\n<think>\nIs 1 </ 2?\n\nNo.\n</think>\n\nYes.\n",
         {"Is 1 </ 2?\n\nNo.", "Yes.\n"});
  Expect(kHermes, "<think>\n\n</think>\n\n", {});
  Expect(kHermes, "<think>Cut </thi", {"Cut </thi"});
  Expect(kHermes, "<think>a</think>b<think>c</think>", {"a", "b<think>c</think>"});
  Expect(kHermes, R"(<think><tool_call>{"name": "f"}</think>)", {R"(<tool_call>{"name": "f"})"});
  ExpectContent(kHermes, "Write <think>a</think>.");

  const Options opened{.format = {.reasoning = ReasoningFormat::kThink},
                       .starts_in_reasoning = true};
  Expect(opened, "\nHm.\n</think>\n\nYes, so. ", {"Hm.", "Yes, so. "});
  Expect(opened, "<think>Again.</think>Yes.", {"Again.", "Yes."});
  Expect(opened, "</think>Yes.", {"", "Yes."});
}

TEST(ReplyParserTest, APromptMayOpenTheReasoning) {
  const auto opens = [](const char* prompt) {
    return EndsInReasoning(prompt, ReasoningFormat::kThink);
  };
  EXPECT_TRUE(opens("<|im_start|>assistant\n<think>\n"));
  EXPECT_TRUE(opens("<|im_start|>assistant\n<think>\nFirst,"));
  EXPECT_FALSE(opens("<|im_start|>assistant\n<think>\n\n</think>\n\n"));
  EXPECT_FALSE(opens("What is <think><|im_end|>\n<|im_start|>assistant\n"));
  EXPECT_FALSE(opens("[INST] What is <think> [/INST]"));
  EXPECT_FALSE(opens(""));
  EXPECT_FALSE(EndsInReasoning("<think>", ReasoningFormat::kNone));
}

TEST(ReplyParserTest, Hermes) {
  Expect(kHermes,
         "<think>Hm.</think>\n\nWait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n"
         "</tool_call>\n<tool_call>{\"arguments\":{},\"name\":\"\\u00e9\"}</tool_call>\nDone.",
         {"Hm.", "Wait.\nDone.", {{"f", R"({"a": 1})"}, {"é", "{}"}}});
  Expect(kHermes,
         R"(<tool_call>{"name": "f", "arguments": {"a": "\"}</tool_call>\\"}}</tool_call>)",
         {.calls = {{"f", R"({"a": "\"}</tool_call>\\"})"}}});
  Expect(kHermes, R"(<tool_call>{"id": 7, "x": {"name": "g"}, "name": "f"} {"name": "g"})",
         {.calls = {{"f", "{}"}, {"g", "{}"}}});
  Expect(kHermes, R"(<tool_call>{"name": "f", "arguments": null})", {.calls = {{"f", "{}"}}});
  Expect(kHermes, R"(<tool_call>{"name": "f", "arguments": "{\"a\": 1}"})",
         {.calls = {{"f", R"({"a": 1})"}}});
}

TEST(ReplyParserTest, WhatIsNoCallIsContent) {
  for (const char* rest : {"", " is a tag.", "\n<function=f>", "{'name': 'f'}", R"({"name": 1})",
                           R"({"name": ""})", R"({"arguments": {}})", R"({"name": "f", "argu)",
                           R"({"name": "f", "arguments": [1]})", R"({"arguments": {"a": 1)"}) {
    ExpectContent(kHermes, absl::StrCat("So \n<tool_call>", rest));
    ExpectContent(kHermes, absl::StrCat("<tool_call>", rest, "\n</tool_call>\n"));
  }
  ExpectContent(kHermes, R"({"name": "f", "arguments": {}})");
  Expect(kHermes, R"(<tool_call>{<tool_call>{"name": "f"})", {"", "<tool_call>{", {{"f", "{}"}}});
}

TEST(ReplyParserTest, ABrokenCallEndsAtItsMarker) {
  const std::string start = R"(<tool_call>{"name": "f", "arguments": {"a": [1)";
  Expect(kHermes, start, {.calls = {{"f", R"({"a": [1)"}}});
  Expect(kHermes, start + "</tool_call>Hi", {"", "Hi", {{"f", R"({"a": [1)"}}});
  Expect(kHermes, start + "]}\n</tool_call>", {.calls = {{"f", R"({"a": [1]})"}}});
  Expect(kHermes, start + "]}}}\n</tool_call>", {"", "}", {{"f", R"({"a": [1]})"}}});
}

TEST(ReplyParserTest, Llama) {
  const std::string call = R"({"name": "f", "parameters": {"a": ";"}})";
  const std::pair<std::string, std::string> f = {"f", R"({"a": ";"})"};
  Expect(kLlama, "\n" + call, {.calls = {f}});
  Expect(kLlama, "Wait. <|python_tag|>" + call, {"", "Wait.", {f}});
  Expect(kLlama, call + R"( ; {"type": "function", "arguments": {}, "name": "g"}; Done.)",
         {"", "Done.", {f, {"g", "{}"}}});
  Expect(kLlama, call + R"(; {"name": "Ann"})", {"", R"({"name": "Ann"})", {f}});
  ExpectContent(kLlama, "Send " + call);
  ExpectContent(kLlama, R"( {"name": "Ann", "age": 3} )");
  ExpectContent(kLlama, R"({"parameters": {"name": "f"}})");
  ExpectContent(kLlama, R"({"name": "GPT-2", "parameters": 124e6})");
  ExpectContent(kLlama, "<|python_tag|>print(1)");
}

TEST(ReplyParserTest, Mistral) {
  const ReplyParts two = {"", "Wait.", {{"f", R"({"a": "]"})"}, {"g", "{}"}}};
  Expect(kMistral,
         R"(Wait. [TOOL_CALLS] [{"name": "f", "arguments": {"a": "]"}, "id": "a1b2c3d4e"},
            {"name": "g", "arguments": {}}])",
         two);
  Expect(kMistral, R"(Wait.[TOOL_CALLS]f[ARGS]{"a": "]"}[TOOL_CALLS]g[ARGS]{})", two);
  Expect(kMistral, R"(Wait.[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": "]"}[TOOL_CALLS]g{})", two);
  Expect(kMistral, R"([TOOL_CALLS][{"name": "f"}], [1])", {"", ", [1]", {{"f", "{}"}}});
  for (const char* rest : {"", "[]", "[1]", "f[ARGS]", " is not {a}", "[ARGS]{}"}) {
    ExpectContent(kMistral, absl::StrCat("[TOOL_CALLS]", rest));
  }
}

TEST(ReplyParserTest, LaterCallsMayBeDropped) {
  Expect({.format = kMistral.format, .single_call = true},
         "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{\"a\": 1} Done.", {"", "Done.", {{"f", "{}"}}});
}

TEST(ReplyParserTest, TextIsReleasedAsSoonAsItsPartIsKnown) {
  ReplyParser parser(kHermes);
  EXPECT_EQ(parser.Push("<think>One <").reasoning, "One");
  EXPECT_EQ(parser.held_bytes(), 2U);
  EXPECT_EQ(parser.Push("/think>Two").content, "Two");
  EXPECT_TRUE(parser.Push(R"(<tool_call>{"name": "f", "arguments")").tool_calls.empty());
  using testing::ElementsAre, testing::FieldsAre;
  EXPECT_THAT(parser.Push(R"(: {"a)").tool_calls, ElementsAre(FieldsAre(0, "f", R"({"a)")));
  EXPECT_THAT(parser.Push(R"(": "b )").tool_calls, ElementsAre(FieldsAre(0, "", R"(": "b )")));
  EXPECT_THAT(parser.Push(R"("}}</tool_call><tool_call>{"arguments": {}, "name": "g")").tool_calls,
              ElementsAre(FieldsAre(0, "", R"("})"), FieldsAre(1, "g", "{}")));

  EXPECT_NE(ReplyParser(kMistral).Push("[TOOL_CALLS]" + std::string(300, 'a')).content, "");
}

// A parser that read what it holds again at each piece would not finish.
TEST(ReplyParserTest, LongHeldText) {
  constexpr size_t kSize = 500'000;
  for (const std::string& text :
       {std::string(kSize, ' '), R"(<tool_call>{"arguments": )" + std::string(kSize, '{')}) {
    EXPECT_TRUE(ParseInPieces(kHermes, text, [] { return 4; }).content == text);
  }
}

class ReplyPropertyTest : public testing::Test {
 protected:
  std::string Pick(const std::vector<const char*>& choices) {
    return choices[random_() % choices.size()];
  }

  std::string Space() { return Pick({"", "", " ", "\n", "\r\n\t"}); }

  std::string Object(int depth) {
    std::string text = "{" + Space();
    for (size_t left = random_() % 3; left > 0; --left) {
      absl::StrAppend(&text, Pick({R"("name")", R"("arguments")", R"("é}")"}), ":", Space());
      text += depth > 0 && random_() % 3 == 0
                  ? "[" + Object(depth - 1) + "]"
                  : Pick({"-1.5e3", "null", "[]", R"("</tool_call>")", R"("[TOOL_CALLS]; {")",
                          R"("\\")", R"("\"}🙂")", R"("</think>")"});
      if (left > 1) text += ",";
    }
    return text + "}";
  }

  std::string CallObject(const std::string& name, const std::string& arguments) {
    return absl::Substitute(
        random_() % 2 == 0 ? R"({$3"name":$3"$0",$3"$1":$3$2$3})" : R"({"$1"$3:$2,"name":"$0"$3})",
        name, Pick({"arguments", "parameters"}), arguments, Space());
  }

  std::string WriteCalls(ToolFormat format, const ReplyParts& parts) {
    const bool is_list = format == ToolFormat::kMistral && random_() % 2 == 0;
    std::string text = is_list ? "[TOOL_CALLS]" + Space() + "[" : "";
    if (format == ToolFormat::kLlama3Json && !parts.content.empty()) text = "<|python_tag|>";
    for (const char* separator = ""; const auto& [name, arguments] : parts.calls) {
      const std::string object = Space() + CallObject(name, arguments) + Space();
      if (format == ToolFormat::kHermes) {
        absl::StrAppend(&text, "<tool_call>", object, "</tool_call>", Space());
      } else if (format == ToolFormat::kMistral && !is_list) {
        absl::StrAppend(&text, "[TOOL_CALLS]", name, "[ARGS]", arguments);
      } else {
        absl::StrAppend(&text, std::exchange(separator, is_list ? "," : ";"), object);
      }
    }
    return is_list ? text + "]" : text;
  }

  ReplyParts ParseAtRandom(const Options& options, absl::string_view text) {
    return ParseInPieces(options, text, [&] { return random_() % 9; });
  }

  std::mt19937 random_;
};

TEST_F(ReplyPropertyTest, CallsComeBackAndACutOneKeepsItsStart) {
  for (int seed = 0; seed < 2000; ++seed) {
    random_.seed(seed);
    const Options options{
        .format = {static_cast<ToolFormat>(1 + seed % 3), ReasoningFormat::kThink}};
    ReplyParts parts{Pick({"", "Hm, <b> é"}), Pick({"", "I will [try] <it>."})};
    for (size_t left = 1 + random_() % 3; left > 0; --left) {
      parts.calls.emplace_back(Pick({"f", "get-time.v2", "天气"}), Object(2));
    }
    std::string text = Space();
    if (!parts.reasoning.empty()) text += "<think>" + Space() + parts.reasoning + "\n</think>\n";
    if (parts.reasoning.empty() && !parts.content.empty()) text.clear();
    text += parts.content + Space() + WriteCalls(options.format.tools, parts);
    ASSERT_EQ(ParseAtRandom(options, text), parts) << "seed " << seed << ": " << text;

    text.resize(ValidUtf8Size(text.substr(0, random_() % text.size())));
    const ReplyParts cut = ParseWhole(options, text);
    ASSERT_EQ(ParseAtRandom(options, text), cut) << "seed " << seed << ": " << text;
    ASSERT_TRUE(KeepsAllText(options, text, cut)) << "seed " << seed << ": " << text;
    for (size_t i = 0; i < cut.calls.size(); ++i) {
      ASSERT_EQ(cut.calls[i].first, parts.calls.at(i).first) << "seed " << seed;
      ASSERT_THAT(parts.calls[i].second, testing::StartsWith(cut.calls[i].second));
    }
  }
}

TEST_F(ReplyPropertyTest, AnyTextGivesTheSamePartsHoweverItIsCut) {
  const std::vector<const char*> pieces = {"<think>",
                                           "</think>",
                                           "<tool_call>",
                                           "</tool_call>",
                                           "<|python_tag|>",
                                           "[TOOL_CALLS]",
                                           "f[ARGS]{",
                                           R"({"name": "f")",
                                           R"(, "arguments": {)",
                                           R"({"parameters": {}, "name": "g"})",
                                           "<",
                                           "</t",
                                           "{",
                                           "}",
                                           "[",
                                           "]",
                                           "\"",
                                           "\\",
                                           ":",
                                           ",",
                                           ";",
                                           " ",
                                           "\n",
                                           "null",
                                           "日"};
  int num_with_calls = 0;
  for (int seed = 0; seed < 10'000; ++seed) {
    random_.seed(seed);
    const Options options = OptionsFromBits(seed);
    std::string text;
    for (size_t left = random_() % 24; left > 0; --left) text += Pick(pieces);
    const ReplyParts parts = ParseWhole(options, text);
    ASSERT_EQ(ParseAtRandom(options, text), parts) << "seed " << seed << ": " << text;
    ASSERT_TRUE(KeepsAllText(options, text, parts)) << "seed " << seed << ": " << text;
    num_with_calls += !parts.calls.empty();
  }
  EXPECT_GT(num_with_calls, 200);
}

}  // namespace
}  // namespace lockstep
