// What has no counterpart in Python: loading, messages and limits. test_against_transformers.py
// has the language itself.
#include "worker/text/jinja/template.h"

#include <random>
#include <string>
#include <thread>
#include <vector>

#include <absl/strings/str_cat.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/text/chat/chat_template.h"

namespace lockstep {
namespace {

auto IsRefused(const std::string& text) {
  return FailsWith(absl::StatusCode::kInvalidArgument, text);
}

std::string Repeated(absl::string_view piece, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) absl::StrAppend(&text, piece);
  return text;
}

absl::StatusOr<std::string> Render(absl::string_view source, const Json& variables = Json::object(),
                                   const jinja::Limits& limits = {}) {
  ASSIGN_OR_RETURN(const jinja::Template parsed, jinja::Template::Parse(source));
  return parsed.Render({&variables}, limits);
}

class ChatTemplateTest : public testing::Test {
 protected:
  absl::StatusOr<std::string> Chat(absl::string_view variables = "{}") const {
    ASSIGN_OR_RETURN(const auto chat_template, ChatTemplate::Load(folder_.path()));
    return chat_template->Render(*ParseJson(variables, "variables"));
  }

  void WriteNamed(const std::string& name, absl::string_view source) const {
    std::filesystem::create_directory(folder_.path() / "additional_chat_templates");
    folder_.Write("additional_chat_templates/" + name + ".jinja", source);
  }

  TempFolder folder_;
};

TEST_F(ChatTemplateTest, AModelMayHaveNone) {
  EXPECT_THAT(Chat(), FailsWith(absl::StatusCode::kNotFound, "has no chat template"));
  folder_.Write("tokenizer_config.json", R"({"chat_template": null})");
  EXPECT_THAT(Chat(), FailsWith(absl::StatusCode::kNotFound, "has no chat template"));
  EXPECT_EQ(ReadEosToken(folder_.path()).value(), "");
}

TEST_F(ChatTemplateTest, NewerPlacesOverrideOlderOnes) {
  folder_.Write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(Chat().value(), "processor");
  folder_.Write("tokenizer_config.json", R"({"chat_template": "config"})");
  EXPECT_EQ(Chat().value(), "config");
  folder_.Write("chat_template.jinja", "\xEF\xBB\xBFown\r\nfile\r\n");
  EXPECT_EQ(Chat().value(), "own\nfile");
}

TEST_F(ChatTemplateTest, ToolsSelectTheNamedTemplate) {
  folder_.Write("tokenizer_config.json", R"({"chat_template": [
      {"name": "rag", "template": "{% never used"},
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})");
  EXPECT_EQ(Chat().value(), "plain");
  EXPECT_EQ(Chat(R"({"tools": null})").value(), "plain");
  EXPECT_EQ(Chat(R"({"tools": []})").value(), "tools");

  WriteNamed("tool_use", "tools file");
  EXPECT_EQ(Chat(R"({"tools": []})").value(), "tools file");
  EXPECT_THAT(Chat(), IsRefused("only chat template is for requests with tools"));
  folder_.Write("chat_template.jinja", "plain file");
  EXPECT_EQ(Chat().value(), "plain file");
}

TEST_F(ChatTemplateTest, SpecialTokensInEverySpelling) {
  folder_.Write("chat_template.jinja",
                "{{ bos_token }} {{ eos_token }} {{ boi_token }} {{ image_token }} "
                "{{ pad_token is defined }} {{ add_bos_token is defined }} {{ tools, documents }}");
  folder_.Write("tokenizer_config.json", R"({
      "bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"},
      "pad_token": null, "add_bos_token": true, "boi_token": "<boi>",
      "extra_special_tokens": {"image_token": "<image>"},
      "model_max_length": 1000000000000000019884624838656})");
  EXPECT_EQ(Chat().value(), "<s> </s> <boi> <image> False False (None, None)");
  EXPECT_THAT(Chat(R"({"bos_token": "mine"})").value(), testing::StartsWith("mine </s>"));
  EXPECT_EQ(ReadEosToken(folder_.path()).value(), "</s>");
}

TEST_F(ChatTemplateTest, TheTokenMapOverridesOnlyAnOldConfig) {
  folder_.Write("chat_template.jinja", "{{ bos_token }} {{ eos_token }}");
  folder_.Write("special_tokens_map.json", R"({"bos_token": "B", "eos_token": {"content": "E"}})");
  folder_.Write("tokenizer_config.json", R"({"eos_token": "e"})");
  EXPECT_EQ(Chat().value(), "B E");
  EXPECT_EQ(ReadEosToken(folder_.path()).value(), "E");
  folder_.Write("tokenizer_config.json", R"({"eos_token": "e", "added_tokens_decoder": {}})");
  EXPECT_EQ(Chat().value(), "B e");
}

TEST_F(ChatTemplateTest, ABrokenTemplateHasNoFallback) {
  folder_.Write("tokenizer_config.json", "{");
  EXPECT_THAT(Chat(), IsRefused("tokenizer_config.json is not valid JSON"));
  folder_.Write("tokenizer_config.json", R"({"chat_template": 1})");
  EXPECT_THAT(Chat(), IsRefused("must be a string or a list"));
  folder_.Write("tokenizer_config.json", R"({"chat_template": ["a"]})");
  EXPECT_THAT(Chat(), IsRefused("needs a \"name\" and a \"template\""));

  folder_.Write("tokenizer_config.json", R"({"chat_template": "fine"})");
  std::filesystem::create_symlink("gone", folder_.path() / "chat_template.jinja");
  EXPECT_THAT(Chat(), IsRefused("cannot read"));
  std::filesystem::remove(folder_.path() / "chat_template.jinja");
  folder_.Write("chat_template.jinja", "a\n{{ a | shout }}");
  EXPECT_THAT(Chat(), IsRefused("chat_template.jinja: line 2: unknown filter 'shout'"));
}

TEST_F(ChatTemplateTest, APlainChatMustRender) {
  const auto load = [&](const char* source) {
    return ChatTemplate::Load(folder_.path(), {.source = source}).status();
  };
  EXPECT_THAT(load("\n{{ messages[0].content + 1 }}"),
              IsRefused("--chat-template: it cannot render a chat of one turn: line 2: "));
  EXPECT_OK(load("{{ raise_exception('Begin with a system message') }}"));
  EXPECT_OK(load("{{ messages[0].content[0].text + '!' }}"));  // It needs parts, and gets them.

  const char* lists_tools = "{% for tool in tools %}{% endfor %}";
  EXPECT_THAT(load(lists_tools), IsRefused("cannot render a chat of one turn"));
  WriteNamed("tool_use", lists_tools);
  EXPECT_OK(load(""));
}

TEST_F(ChatTemplateTest, OverridesReplaceEveryTemplateAndSetDefaults) {
  folder_.Write("tokenizer_config.json", R"({"bos_token": "<s>", "chat_template": "{% broken"})");
  WriteNamed("tool_use", "tools");
  ChatTemplate::Overrides overrides{.source = "{{ bos_token }}{{ a }}{{ b }}",
                                    .variables = R"({"a": 1, "b": 2})"};
  ASSERT_OK_AND_ASSIGN(const auto loaded, ChatTemplate::Load(folder_.path(), overrides));
  EXPECT_EQ(loaded->Render({{"b", 3}, {"tools", Json::array()}}).value(), "<s>13");

  for (const auto& [variables, error] : {std::pair{"{", "is not valid JSON"},
                                         {"[]", "must be a JSON object"},
                                         {R"({"tools": []})", "cannot set tools"}}) {
    overrides.variables = variables;
    EXPECT_THAT(ChatTemplate::Load(folder_.path(), overrides), IsRefused(error));
  }
}

// test_against_transformers.py has the formats that are in its corpus.
TEST_F(ChatTemplateTest, TheToolFormatIsThatOfTheCallsItWrites) {
  const auto format_of = [&](absl::string_view prompt, absl::string_view call) {
    const std::string source =
        absl::StrCat(prompt, "{% for m in messages %}{{ m.content }}",
                     "{% for c in m.tool_calls %}", call, "{% endfor %}{% endfor %}");
    return ChatTemplate::Load(folder_.path(), {.source = source}).value()->reply_format().tools;
  };
  EXPECT_EQ(format_of("", "[TOOL_CALLS] [{{ c.function | tojson }}]"), ToolFormat::kMistral);
  EXPECT_EQ(format_of("", "<|python_tag|>{{ c.function | tojson }}"), ToolFormat::kLlama3Json);
  EXPECT_EQ(format_of("", "<call>{{ c.function | tojson }}</call>"), ToolFormat::kNone);
  EXPECT_EQ(format_of("", "<tool_call>{{ c.function }}</tool_call>"), ToolFormat::kNone);

  const std::string asks = "{{ tools }} Answer with <tool_call>\n{...}\n</tool_call>";
  EXPECT_EQ(format_of(asks, ""), ToolFormat::kHermes);
  EXPECT_EQ(format_of(asks, "<tool_call>{{ c.function.arguments.key }}"), ToolFormat::kNone);
}

TEST_F(ChatTemplateTest, RaiseExceptionGivesItsMessageOnOneLine) {
  folder_.Write("chat_template.jinja", "{{ raise_exception('Unknown role: ' ~ role) }}");
  EXPECT_EQ(Chat(R"({"role": "a\nb"})").status(),
            absl::InvalidArgumentError("chat template: Unknown role: a b"));
  const std::string long_role = absl::StrCat(R"({"role": ")", Repeated("é", 9000), "\"}");
  EXPECT_THAT(Chat(long_role), IsRefused("é..."));
}

TEST(TemplateTest, ParsingNamesTheLineEvenInADeadBranch) {
  const auto parse = [](absl::string_view line) {
    return jinja::Template::Parse(
        absl::StrCat("{% if false -%}\r\n{# \n #}", line, "\n{% endif %}"));
  };
  EXPECT_OK(parse("{{ a }}"));
  EXPECT_THAT(parse("{{ a | shout }}"), IsRefused("line 3: unknown filter 'shout'"));
  EXPECT_THAT(parse("{{ a | map('shout') }}"), IsRefused("line 3: unknown filter 'shout'"));
  EXPECT_THAT(parse("{{ a is loud }}"), IsRefused("line 3: unknown test 'loud'"));
  EXPECT_THAT(parse("{{ a | rejectattr('b', 'loud') }}"), IsRefused("line 3: unknown test 'loud'"));
  EXPECT_THAT(parse("{{ a.b.zfill(2) }}"), IsRefused("line 3: unknown method 'zfill'"));
  EXPECT_THAT(parse("{{ joiner() }}"), IsRefused("line 3: joiner() is not supported"));
  EXPECT_OK(parse("{{ a.append(1) }}"));  // Python's sandbox, too, refuses it only when it runs.
  EXPECT_THAT(parse("{% import 'a' %}"),
              IsRefused("line 3: unknown or misplaced statement 'import'"));
  EXPECT_THAT(parse("{{ a b }}"), IsRefused("line 3: expected '}}', not 'b'"));
  EXPECT_THAT(parse("{{ 'a }}"), IsRefused("line 3: this string has no closing quote"));
  EXPECT_THAT(parse("{% if a %}"), IsRefused("line 1: this block has no 'endif'"));
}

TEST(TemplateTest, RenderingNamesTheLine) {
  EXPECT_THAT(Render("\n{{ 'a' + ('b' if false) }}"), IsRefused("line 2: "));
  EXPECT_THAT(Render("\n{{ 'a' + none }}"), IsRefused("line 2: cannot add str and none"));
  EXPECT_THAT(Render("{% macro m() %}\n{{ user.name }}{% endmacro %}\n{{ m() }}"),
              IsRefused("line 2: 'user' is undefined"));
  EXPECT_THAT(Render("{% macro m() %}a{% endmacro %}\n{{ m() + 1 }}"), IsRefused("line 2: "));
}

TEST(TemplateTest, TextMustBeUtf8) {
  EXPECT_THAT(Render("\xFF"), IsRefused("not UTF-8"));
  EXPECT_THAT(Render("{{ a }}", {{"a", "\xE6\x97"}}), IsRefused("not UTF-8"));
}

TEST(TemplateTest, ThreadsShareATemplate) {
  ASSERT_OK_AND_ASSIGN(const jinja::Template shared,
                       jinja::Template::Parse("{% for i in range(500) %}{{ id }}{% endfor %}"));
  std::vector<std::jthread> threads;
  for (int id = 0; id < 4; ++id) {
    threads.emplace_back([&shared, id] {
      const Json variables = {{"id", id}};
      EXPECT_EQ(shared.Render({&variables}).value(), Repeated(absl::StrCat(id), 500));
    });
  }
}

TEST(LimitsTest, Source) {
  EXPECT_OK(Render(std::string(jinja::kMaxSourceBytes, 'a')));
  EXPECT_THAT(Render(std::string(jinja::kMaxSourceBytes + 1, 'a')), IsRefused("limit of 1048576"));
}

TEST(LimitsTest, SyntaxDepth) {
  EXPECT_EQ(Render("{{ 0" + Repeated(" + 1", 150) + " }}").value(), "150");
  for (const char* piece : {"(", "[", "-", "not ", "a(", "a[", "1+", "a.", "a|d(", "1 if "}) {
    EXPECT_THAT(Render("{{ " + Repeated(piece, 5000) + "a }}"), IsRefused("limit of 200 levels"))
        << piece;
  }
  EXPECT_THAT(Render("{{ 0" + Repeated("|d", 5000) + " }}"), IsRefused("limit of 200 levels"));
  EXPECT_THAT(Render(Repeated("{% if a %}", 5000)), IsRefused("limit of 200 levels"));
}

TEST(LimitsTest, ValueDepth) {
  const Json nested = Json::parse(R"({"a": )" + Repeated("[", 500) + Repeated("]", 500) + "}");
  EXPECT_THAT(Render("", nested), IsRefused("limit of 128 levels"));
  EXPECT_THAT(Render("{% set s = namespace(a=[]) %}"
                     "{% for i in range(500) %}{% set s.a = [s.a] %}{% endfor %}"),
              IsRefused("limit of 128 levels"));
  EXPECT_THAT(Render("{% set s = namespace() %}{% set s.a = [s] %}"), IsRefused("cannot hold"));
  EXPECT_THAT(Render("{% set s = namespace() %}{% for i in [1] %}{% set s.a = loop %}{% endfor %}"),
              IsRefused("cannot hold"));
}

TEST(LimitsTest, Recursion) {
  EXPECT_THAT(Render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"),
              IsRefused("limit of 1000 levels"));
  EXPECT_THAT(Render("{{ 'a' | map(*['map'] * 5000) }}"), IsRefused("limit of 128 arguments"));
}

TEST(LimitsTest, Work) {
  const jinja::Limits limits{.max_steps = 100'000};
  const auto in_loop = [&](absl::string_view body) {
    return Render(absl::StrCat("{% for i in range(1000) %}", body, "{% endfor %}"),
                  {{"text", std::string(100'000, 'a')}}, limits);
  };
  EXPECT_OK(in_loop("{{ i }}"));
  for (const char* body : {"{% for j in range(1000) %}{% endfor %}", "{{ 'b' in text }}",
                           "{{ text | length }}", "{{ '' * 10 ** 18 }}", "{{ 1 ** (10 ** 18) }}"}) {
    EXPECT_THAT(in_loop(body), IsRefused("limit of 100000 steps")) << body;
  }
  // Two small values whose comparison would visit 2^100 items.
  EXPECT_THAT(Render("{% set s = namespace(a=1) %}{% for i in range(100) %}"
                     "{% set s.a = [s.a, s.a] %}{% endfor %}{{ s.a == s.a }}",
                     Json::object(), limits),
              IsRefused("limit of 100000 steps"));
  EXPECT_THAT(Render("{{ 10 ** 40 }}"), IsRefused("integer is too large"));
}

TEST(LimitsTest, TextAndMemory) {
  const auto render = [](absl::string_view source) {
    return Render(source, Json::object(), {.max_text_bytes = 1000, .max_memory_bytes = 100'000});
  };
  EXPECT_OK(render("{{ 'a' * 1000 }}"));
  EXPECT_THAT(render("{{ 'a' * 1000 }}b"), IsRefused("limit of 1000 bytes"));
  EXPECT_THAT(render("{% set a = 'a' * 600 %}{% set b = a + a %}"),
              IsRefused("limit of 1000 bytes"));
  EXPECT_THAT(render("{{ [[1]] | tojson(indent=10 ** 12) }}"), IsRefused("limit of 1000 bytes"));
  EXPECT_THAT(render("{{ [1] * 10 ** 12 }}"), IsRefused("100000 bytes of memory"));

  // Memory counts while a value lives, and no longer.
  const std::string loop = "{% set s = namespace(a=[]) %}{% for i in range(200) %}";
  EXPECT_OK(render(loop + "{% set s.a = ['a' * 900] %}{% endfor %}"));
  EXPECT_THAT(render(loop + "{% set s.a = s.a + ['a' * 900] %}{% endfor %}"),
              IsRefused("100000 bytes of memory"));
}

TEST(MutationTest, EveryMutantRendersOrFailsWithOneLine) {
  const std::string original = R"({%- macro show(v, pad='é') -%}
  {% if v is mapping %}{% for k, x in v | dictsort %}{{ k ~ show(x) }}{% endfor %}
  {%- elif v is not string and v is iterable %}{{ v | map('tojson', indent=1) | join(pad) }}
  {%- else %}{{ '%5s\x41' % (v,) }}{% endif %}
{%- endmacro %}{# note #}{% raw %}{{{% endraw %}
{% set s = namespace(n=1.5e1, all=[]) %}
{% for m in messages[::-1] if m.role in ('user', "tool") %}
  {% set s.all = s.all + [m.content.split('日')[-1].strip()[1:-1] | title] %}
  {% set t | upper %}{{ show(m) }}{{ loop.nextitem if not loop.last else 7 // 2 ** 2 }}{% endset %}
  {{- t.replace('A', '{}').rsplit(none, 1), '{0}'.format(s.n % 4) | indent(2) }}
  {% if loop.index > 1 %}{% break %}{% endif %}
{% endfor %}{{ s.all | select('ne', '') | sort | first, {'a': range(3) | sum} }})";
  const Json variables = Json::parse(R"({"messages": [
      {"role": "user", "content": "a 日 本語 🙂 ", "extra": [1, null, {"b": 2.5}]},
      {"role": "tool", "content": ""}]})");
  ASSERT_OK(Render(original, variables));

  int num_rendered = 0;
  for (int seed = 0; seed < 5000; ++seed) {
    std::minstd_rand random(seed);
    random.discard(2);
    std::string mutant = original;
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      const size_t at = random() % mutant.size();
      const size_t num_removed = random() % 4;
      const size_t from = random() % original.size();
      mutant.replace(at, num_removed, original, from, random() % 6);
    }
    if (seed % 10 == 0) mutant.resize(random() % mutant.size());
    const absl::StatusOr<std::string> text = Render(mutant, variables, {.max_steps = 100'000});
    num_rendered += text.ok();
    if (text.ok()) continue;
    ASSERT_THAT(text, IsRefused("")) << "seed " << seed;
    ASSERT_FALSE(absl::StrContains(text.status().message(), '\n')) << "seed " << seed;
  }
  EXPECT_GT(num_rendered, 250);  // Enough of them get past the parser to try the evaluator.
}

}  // namespace
}  // namespace lockstep
