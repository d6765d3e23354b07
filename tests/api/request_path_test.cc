#include <string>
#include <vector>

#include <absl/strings/str_join.h>
#include <absl/synchronization/notification.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "tests/api/toy_model.h"
#include "tests/support/status.h"
#include "worker/api/generation.h"
#include "worker/api/routes/logprobs.h"
#include "worker/api/work_pool.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

auto Invalid(const char* text) { return FailsWith(absl::StatusCode::kInvalidArgument, text); }

std::vector<TokenId> AfterBos(absl::string_view text) {
  std::vector<TokenId> ids = Ids(text);
  ids.insert(ids.begin(), kBos);
  return ids;
}

std::vector<std::string> Texts(const std::vector<AnswerChunk>& chunks) {
  std::vector<std::string> texts;
  for (const AnswerChunk& chunk : chunks) texts.push_back(chunk.text);
  return texts;
}

class RequestPathTest : public testing::Test {
 protected:
  absl::StatusOr<Generation> Prepare(Prompt prompt, const GenerationOptions& options = {}) {
    ASSIGN_OR_RETURN(auto choices,
                     Intake(model_, kToyLimits, policy_).Prepare(std::move(prompt), options));
    return std::move(choices.front());
  }
  absl::StatusOr<TextPrompt> Chat(
      const char* request = R"({"messages": [{"role": "user", "content": "Hi"}]})") {
    Json json = Json::parse(request);
    return RenderChat(model_, json);
  }
  Request RequestFor(Prompt prompt, const GenerationOptions& options = {}) {
    return Prepare(std::move(prompt), options).value().request;
  }
  Transcriber TranscriberFor(const GenerationOptions& options = {}) {
    return Prepare(hi_, options).value().transcriber;
  }

  ServedModel model_ = LoadToyModel();
  const TextPrompt hi_{.text = "Hi"};
  RequestPolicy policy_;
};

TEST_F(RequestPathTest, EachInputGetsBosOnceOrAsAsked) {
  EXPECT_EQ(RequestFor(hi_).prompt, AfterBos("Hi"));
  EXPECT_EQ(RequestFor(TextPrompt{.text = "Hi", .add_special_tokens = false}).prompt, Ids("Hi"));
  EXPECT_EQ(RequestFor(Ids("Hi")).prompt, Ids("Hi"));
  EXPECT_EQ(RequestFor(*Chat()).prompt, AfterBos("user:Hi;bot:"));
}

TEST_F(RequestPathTest, UnsetFieldsComeFromTheModelAndZeroIsNotUnset) {
  model_ = LoadToyModel(R"({"do_sample": true, "temperature": 0.5, "top_k": 7, "top_p": 0.75,
                            "min_p": 0.25, "repetition_penalty": 1.5, "max_new_tokens": 9})");
  const Request unset = RequestFor(hi_);
  EXPECT_EQ(unset.max_tokens, 9);
  EXPECT_THAT(unset.sampling, testing::FieldsAre(1.5F, 0, 0, 0.5F, 7, 0.75F, 0.25F, testing::_));

  const Request set = RequestFor(hi_, {.max_tokens = 0,
                                       .temperature = 0,
                                       .top_k = -1,
                                       .top_p = 1,
                                       .min_p = 0,
                                       .repetition_penalty = 1,
                                       .seed = 0});
  EXPECT_EQ(set.max_tokens, 0);
  EXPECT_THAT(set.sampling, testing::FieldsAre(1, 0, 0, 0, 0, 1, 0, 0));
}

TEST_F(RequestPathTest, TheModelsTokenLimitYieldsToTheContext) {
  model_ = LoadToyModel(R"({"max_new_tokens": 2048})");
  EXPECT_EQ(RequestFor(hi_).max_tokens, std::nullopt);
}

TEST_F(RequestPathTest, AnUnsetSeedIsFresh) {
  EXPECT_NE(RequestFor(hi_).sampling.seed, RequestFor(hi_).sampling.seed);
}

TEST_F(RequestPathTest, AServersSeedRepeatsTheSeedsOfItsRequests) {
  const auto seeds = [&](uint64_t server_seed) {
    const Intake intake(model_, kToyLimits, {.seed = server_seed});
    const auto next = [&] { return intake.Prepare(hi_, {})->front().request.sampling.seed; };
    return std::vector{next(), next()};
  };
  EXPECT_EQ(seeds(1), seeds(1));
  EXPECT_NE(seeds(1), seeds(2));
  EXPECT_NE(seeds(1)[0], seeds(1)[1]);
}

TEST_F(RequestPathTest, APromptKeepsItsBosAndItsEndAndIsThenHeldToThePolicy) {
  const TextPrompt long_text = {std::string(9999, 'a') + "xyz"};
  EXPECT_EQ(RequestFor(long_text, {.kept_prompt_tokens = 3}).prompt, AfterBos("yz"));
  EXPECT_EQ(RequestFor(AfterBos("xyz"), {.kept_prompt_tokens = 3}).prompt, Ids("xyz"));
  EXPECT_EQ(RequestFor(long_text, {.max_tokens = 60, .kept_prompt_tokens = -1}).prompt,
            AfterBos("xyz"));
  policy_ = {.max_input_tokens = 2, .max_logprobs = 1};
  EXPECT_EQ(RequestFor(long_text, {.kept_prompt_tokens = -1}).prompt, AfterBos("z"));
  EXPECT_THAT(Prepare(hi_), Invalid("prompt has 3 tokens, but --max-input-tokens is 2"));
  EXPECT_THAT(Prepare(Ids("a"), {.logprobs = 2}), Invalid("logprobs must be from 0 to 1"));
}

TEST_F(RequestPathTest, StopStringsWaitForMinTokens) {
  const auto chunks = TranscriberFor({.stop = {"a"}, .min_tokens = 2}).Push(Output(Ids("aaba")));
  ASSERT_THAT(Texts(chunks), ElementsAre("a", "a", "b", ""));
  EXPECT_EQ(chunks.back().ending->stop_string, "a");
}

TEST_F(RequestPathTest, EveryEosIdInTheVocabularyStopsUnlessIgnored) {
  model_ = LoadToyModel(R"({"eos_token_id": [257, 3, 9999]})");
  EXPECT_THAT(RequestFor(hi_, {.stop_token_ids = {7}}).stop_token_ids,
              ElementsAre(7, 3, kEos, kEndOfTurn));
  EXPECT_THAT(RequestFor(hi_, {.stop_token_ids = {7}, .ignore_eos = true}).stop_token_ids,
              ElementsAre(7));
}

TEST_F(RequestPathTest, BadInputNamesItsField) {
  EXPECT_THAT(Prepare(TextPrompt{}), Invalid("prompt is empty"));
  EXPECT_THAT(Prepare(TextPrompt{"\xff"}), Invalid("prompt: "));
  EXPECT_THAT(Prepare(TextPrompt{std::string(1000000, 'a')}), Invalid("prompt has 1000000 bytes"));
  EXPECT_THAT(Prepare(TextPrompt{std::string(99, 'a')}, {.names = {.prompt = "inputs"}}),
              Invalid("inputs has 100 tokens"));
  EXPECT_THAT(Chat(R"({"messages": [{"role": "tool", "content": "a"}]})"),
              Invalid("no tools here"));
  EXPECT_THAT(Prepare(hi_, {.stop = {""}}), Invalid("stop has a string of 0 bytes"));
  EXPECT_THAT(Prepare(hi_, {.stop = {std::string(1025, 'a')}}), Invalid("1025 bytes"));
  EXPECT_THAT(Prepare(hi_, {.stop = std::vector<std::string>(65, "a")}), Invalid("65 strings"));
  EXPECT_THAT(Prepare(hi_, {.stop_token_ids = std::vector(1025, 1)}), Invalid("stop_token_ids"));
  EXPECT_OK(Prepare(hi_, {.stop = std::vector(64, std::string(1024, 'a'))}));
}

TEST_F(RequestPathTest, AModelWithoutATokenizerTakesAndGivesIds) {
  model_ = LoadToyModel("{}", /*with_tokenizer=*/false);
  EXPECT_THAT(Prepare(hi_), Invalid("prompt needs a tokenizer"));
  EXPECT_THAT(Chat(), Invalid("messages cannot be used"));
  EXPECT_THAT(Prepare(Ids("Hi"), {.stop = {"a"}}), Invalid("stop needs a tokenizer"));
  EXPECT_THAT(DecodeTokens(model_, kToyLimits, "ids", Ids("a"), false),
              Invalid("needs a tokenizer"));

  ASSERT_OK_AND_ASSIGN(Generation generation, Prepare(Ids("Hi")));
  const auto chunks = generation.transcriber.Push(Output(Ids("ab"), FinishReason::kLength));
  ASSERT_THAT(Texts(chunks), ElementsAre("", ""));
  EXPECT_EQ(chunks[1].token->token, 'b');
  EXPECT_EQ(chunks[1].ending->completion_tokens, 2);
}

TEST_F(RequestPathTest, DecodingRefusesUnknownIdsAndTooMuchText) {
  EXPECT_EQ(DecodeTokens(model_, kToyLimits, "ids", AfterBos("Hi"), false).value(), "<s>Hi");
  EXPECT_THAT(DecodeTokens(model_, kToyLimits, "ids", std::vector{260}, false), Invalid("id 260"));
  EXPECT_THAT(DecodeTokens(model_, kToyLimits, "ids", std::vector{-1}, false), Invalid("id -1"));
  EXPECT_THAT(
      DecodeTokens(model_, kToyLimits, "ids", std::vector(kMaxRequestBytes / 4 + 1, kWord), false),
      Invalid("in parts"));
}

TEST_F(RequestPathTest, EachTokenHasAChunkEvenWithoutText) {
  Transcriber transcriber = TranscriberFor({.stop = {"ab!"}});
  const std::vector<AnswerChunk> chunks = transcriber.Push(Output(Ids("éabc")));
  ASSERT_THAT(Texts(chunks), ElementsAre("", "é", "", "", "abc"));
  EXPECT_FALSE(chunks.back().ending);
}

TEST_F(RequestPathTest, AStopStringEndsInsideATokenAndDropsTheRest) {
  Transcriber transcriber = TranscriberFor({.stop = {"never", "-wo"}});
  const auto chunks = transcriber.Push(Output({'a', '-', kWord, 'z'}, FinishReason::kLength));
  ASSERT_THAT(Texts(chunks), ElementsAre("a", "", ""));
  EXPECT_THAT(*chunks[2].ending,
              testing::FieldsAre(Ending::Reason::kStopString, testing::_, "-wo", 3, 3, 0));
  EXPECT_THAT(transcriber.Push(Output({'z'})), IsEmpty());
}

TEST_F(RequestPathTest, AStopTokenIsCountedButNotShownAndReleasesHeldText) {
  Transcriber transcriber = TranscriberFor({.stop = {"ab"}, .stop_token_ids = {'b'}});
  const auto chunks = transcriber.Push(Output(Ids("ab"), FinishReason::kStopToken));
  ASSERT_THAT(Texts(chunks), ElementsAre("", "a"));
  EXPECT_THAT(*chunks[1].ending, testing::FieldsAre(Ending::Reason::kStopToken, 'b', "", 3, 2, 0));
}

TEST_F(RequestPathTest, TheTokenLimitMayCutACharacter) {
  const auto chunks = TranscriberFor().Push(Output({0xC3}, FinishReason::kLength));
  EXPECT_THAT(Texts(chunks), ElementsAre("\uFFFD"));
}

TEST_F(RequestPathTest, SpecialTokensShowOnlyOnRequest) {
  EXPECT_THAT(Texts(TranscriberFor().Push(Output({kEos}))), ElementsAre(""));
  EXPECT_THAT(Texts(TranscriberFor({.skip_special_tokens = false}).Push(Output({kEos}))),
              ElementsAre("</s>"));
}

TEST_F(RequestPathTest, AContinuationKeepsItsFirstSpaceAndAChatAnswerDoesNot) {
  EXPECT_THAT(Texts(TranscriberFor().Push(Output(Ids(" a")))), ElementsAre(" ", "a"));
  EXPECT_THAT(Texts(Prepare(*Chat())->transcriber.Push(Output(Ids(" a")))), ElementsAre("", "a"));
}

TEST_F(RequestPathTest, AContinuedMessageKeepsTheSpaceBeforeItsNextWord) {
  const auto answer = [&](const char* options) {
    const std::string request =
        absl::StrCat(R"({"messages": [{"role": "assistant", "content": "Well"}], )", options, "}");
    return Texts(Prepare(*Chat(request.c_str()))->transcriber.Push(Output(Ids(" a"))));
  };
  EXPECT_THAT(answer(R"("continue_final_message": true)"), ElementsAre(" ", "a"));
  EXPECT_THAT(answer(R"("chat_template_kwargs": {"continue_final_message": true})"),
              ElementsAre(" ", "a"));
  EXPECT_THAT(answer(R"("continue_final_message": false)"), ElementsAre("", "a"));
}

TEST_F(RequestPathTest, LogprobsAsJsonTakeTheMemoryThatIsCountedForThem) {
  for (const int num_top : {0, 5, 20}) {
    const ScoredToken token = {kWord, -0.5F, std::vector(num_top, TokenLogprob{'a', -1.25F})};
    const JsonObject entry = ChatLogprob({model_.tokenizer.get()}, token);
    const std::vector<std::string> texts(1500, std::string(JsonText(entry).text()));
    JsonList entries;
    for (size_t i = 0; i < texts.size(); ++i) entries.Add(entry);
    const absl::Cord text = JsonText(entries).text();
    EXPECT_TRUE(text == absl::StrCat("[", absl::StrJoin(texts, ","), "]"));
    constexpr size_t kLastChunkBytes = 4096;  // It may be nearly empty.
    EXPECT_LE(text.EstimatedMemoryUsage(), text.size() + text.size() / 16 + kLastChunkBytes);
  }
}

TEST(WorkPoolTest, ASlowJobDoesNotHoldTheOthers) {
  absl::Notification release, overtaken;
  WorkPool pool(/*num_threads=*/2);
  pool.Submit([&] { release.WaitForNotification(); });
  pool.Submit([&] { overtaken.Notify(); });
  EXPECT_TRUE(overtaken.WaitForNotificationWithTimeout(absl::Minutes(1)));
  release.Notify();
}

}  // namespace
}  // namespace lockstep
