#include "worker/text/detokenizer.h"

#include <algorithm>

#include <gmock/gmock.h>

#include "tests/text/small_tokenizers.h"
#include "worker/base/utf8.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::Pointee;
using Strings = std::vector<std::string>;

class DetokenizerTest : public ::testing::Test {
 protected:
  // What each id releases, and last what Flush does.
  static Strings Stream(const Tokenizer& tokenizer, const std::vector<TokenId>& ids,
                        Detokenizer::Options options = {}) {
    Detokenizer detokenizer(tokenizer, std::move(options));
    Strings pieces;
    for (const TokenId id : ids) pieces.push_back(detokenizer.Push(id));
    pieces.push_back(detokenizer.Flush());
    return pieces;
  }

  const std::unique_ptr<Tokenizer> byte_level_ = ByteLevelFile().Load().value();
  const std::unique_ptr<Tokenizer> fallback_ = ByteFallbackFile().Load().value();
  const TokenId stop_ = byte_level_->Find("STOP").value();
  const TokenId the_ = fallback_->Find("▁the").value();
  const TokenId bos_ = fallback_->Find("<s>").value();
};

TEST_F(DetokenizerTest, HoldsHalfACharacter) {
  EXPECT_THAT(Stream(*byte_level_, {'a', 0xE4, 0xB8, 0xAD}), ElementsAre("a", "", "", "中", ""));
  EXPECT_THAT(Stream(*fallback_, {'a', 0xE4, 0xB8, 0xAD}), ElementsAre("a", "", "", "中", ""));
}

TEST_F(DetokenizerTest, ReplacesACutCharacterAsEachDecoderDoes) {
  EXPECT_THAT(Stream(*byte_level_, {0xE4, 0xB8}), ElementsAre("", "", "\uFFFD"));
  EXPECT_THAT(Stream(*byte_level_, {0xE4, 0xB8, 'a'}), ElementsAre("", "", "\uFFFDa", ""));
  EXPECT_THAT(Stream(*fallback_, {0xE4, 0xB8}), ElementsAre("", "", "\uFFFD\uFFFD"));
  EXPECT_THAT(Stream(*fallback_, {0xE4, the_}), ElementsAre("", "\uFFFD the", ""));
}

TEST_F(DetokenizerTest, ABadFallbackByteSpoilsOnlyTheRestOfItsRun) {
  EXPECT_THAT(Stream(*fallback_, {'\n', 0xFF, 'a', the_, 'a'}),
              ElementsAre("\n", "\uFFFD", "\uFFFD", " the", "a", ""));
}

TEST_F(DetokenizerTest, StripsTheFirstSpaceUnlessItContinuesAText) {
  EXPECT_THAT(Stream(*fallback_, {bos_, the_, the_}), ElementsAre("", "the", " the", ""));
  EXPECT_THAT(Stream(*fallback_, {'a', the_}), ElementsAre("a", " the", ""));
  EXPECT_THAT(Stream(*fallback_, {the_}, {.continues_text = true}), ElementsAre(" the", ""));
}

TEST_F(DetokenizerTest, SkipsSpecialTokensOnRequestAndUnknownIdsAlways) {
  const std::vector<TokenId> ids = {bos_, -1, fallback_->Find("<think>").value(), 1 << 30};
  EXPECT_EQ(Decode(*fallback_, ids, /*skip_special_tokens=*/true), "<think>");
  EXPECT_EQ(Decode(*fallback_, ids, /*skip_special_tokens=*/false), "<s><think>");
}

TEST_F(DetokenizerTest, ShowsTheSpecialTokensThatItIsToldToKeep) {
  EXPECT_TRUE(fallback_->IsSpecial(bos_));
  EXPECT_FALSE(fallback_->IsSpecial(the_));
  EXPECT_THAT(Stream(*fallback_, {bos_}, {.kept_special_tokens = {bos_}}), ElementsAre("<s>", ""));
  EXPECT_THAT(Stream(*fallback_, {bos_}, {.kept_special_tokens = {the_}}), ElementsAre("", ""));
}

TEST_F(DetokenizerTest, SkipsASpecialTokenThatTheNormalizerRespells) {
  TokenizerFile file = ByteFallbackFile();
  file.added_tokens = R"([{"content": "<s>", "special": true, "normalized": true}])";
  EXPECT_THAT(Stream(*file.Load().value(), {'a', bos_}), ElementsAre("a", "", ""));
}

TEST_F(DetokenizerTest, StopsInsideAToken) {
  Detokenizer detokenizer(*byte_level_, {.stop_strings = {"never", "TO"}});
  EXPECT_EQ(detokenizer.Push('a'), "a");
  EXPECT_EQ(detokenizer.matched_stop(), nullptr);
  EXPECT_EQ(detokenizer.Push(stop_), "S");
  EXPECT_THAT(detokenizer.matched_stop(), Pointee(std::string("TO")));
  EXPECT_EQ(detokenizer.Push('a'), "");
  EXPECT_EQ(detokenizer.Flush(), "");
}

TEST_F(DetokenizerTest, HoldsTheStartOfAStopStringUntilItIsDecided) {
  const Detokenizer::Options options = {.stop_strings = {"OP!!"}};
  EXPECT_THAT(Stream(*byte_level_, {stop_, '!', '!'}, options), ElementsAre("ST", "", "", ""));
  EXPECT_THAT(Stream(*byte_level_, {stop_, '!', '?'}, options), ElementsAre("ST", "", "OP!?", ""));
  EXPECT_THAT(Stream(*byte_level_, {stop_, '!'}, options), ElementsAre("ST", "", "OP!"));
}

TEST_F(DetokenizerTest, HoldsNothingIfTheTextIncludesItsStopString) {
  const Detokenizer::Options options = {.stop_strings = {"P!S"}, .include_stop_string = true};
  EXPECT_THAT(Stream(*byte_level_, {stop_, '!', stop_, '?'}, options),
              ElementsAre("STOP", "!", "S", "", ""));
  EXPECT_THAT(Stream(*byte_level_, {stop_, '!'}, options), ElementsAre("STOP", "!", ""));
}

TEST_F(DetokenizerTest, IgnoresStopStringsThatNoTextCanHold) {
  EXPECT_THAT(Stream(*byte_level_, {0xC3, 0xA9}, {.stop_strings = {"", "\xA9"}}),
              ElementsAre("", "é", ""));
}

// Searching or copying the held text for each token would take 10^12 steps.
TEST_F(DetokenizerTest, KeepsUpWithALongStopStringThatAlmostMatches) {
  constexpr int kSize = 1'000'000;
  Detokenizer detokenizer(*byte_level_, {.stop_strings = {std::string(kSize, 'a') + "b"}});
  size_t released = 0;
  for (int i = 0; i < 2 * kSize; ++i) released += detokenizer.Push('a').size();
  EXPECT_EQ(released, kSize);
  EXPECT_EQ(detokenizer.Push('b'), "");
  EXPECT_NE(detokenizer.matched_stop(), nullptr);
}

// The text before the stop string that is complete first, and that string.
std::pair<std::string, std::string> CutSlowly(const std::string& text, const Strings& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      const std::string part = text.substr(begin, end - begin);
      if (std::ranges::count(stops, part) > 0) return {text.substr(0, begin), part};
    }
  }
  return {text, ""};
}

TEST_F(DetokenizerTest, StreamsValidPiecesOfTheTextBeforeTheFirstStop) {
  const std::vector<TokenId> pool = {'a', 'a', 'a', 'S', 0xC3, 0xA9, 0xE4, 0xFF, stop_, the_, bos_};
  for (int seed = 0; seed < 4000; ++seed) {
    std::mt19937 random(seed);
    const Tokenizer& tokenizer = seed % 2 == 0 ? *byte_level_ : *fallback_;
    Strings stops(random() % 4);
    for (std::string& stop : stops) {
      stop = RandomText(random, {"a", "a", "S", "TO", "P", "é", "\uFFFD", " t"}, 4);
    }
    std::vector<TokenId> ids(random() % 16);
    for (TokenId& id : ids) id = pool[random() % pool.size()];

    Detokenizer detokenizer(tokenizer, {.stop_strings = stops});
    std::string joined;
    for (const TokenId id : ids) {
      joined += detokenizer.Push(id);
      ASSERT_EQ(ValidUtf8Size(joined), joined.size()) << "seed " << seed;
    }
    joined += detokenizer.Flush();
    const std::string* stop = detokenizer.matched_stop();
    ASSERT_EQ(std::pair(joined, stop ? *stop : ""), CutSlowly(Decode(tokenizer, ids, true), stops))
        << "seed " << seed;
  }
}

}  // namespace
}  // namespace lockstep
