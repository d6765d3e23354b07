#include "worker/text/tokenizer.h"

#include <algorithm>
#include <thread>

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/text/small_tokenizers.h"
#include "worker/text/detokenizer.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Strings = std::vector<std::string>;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr auto kUnsupported = absl::StatusCode::kUnimplemented;

// What each token of `text` decodes to.
Strings Pieces(const TokenizerFile& file, absl::string_view text, bool add_special_tokens = false) {
  const auto tokenizer = file.Load().value();
  const std::vector<TokenId> ids = tokenizer->Encode(text, add_special_tokens).value();
  Strings pieces;
  for (const TokenId id : ids) pieces.emplace_back(tokenizer->Bytes(id));
  return pieces;
}

std::string Repeat(absl::string_view unit, int count) {
  std::string text;
  while (count-- > 0) text.append(unit.data(), unit.size());
  return text;
}

std::string SplitBy(absl::string_view regex) {
  return absl::StrCat(R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")",
                      absl::StrReplaceAll(regex, {{"\\", "\\\\"}}), "\"}}");
}

TEST(Tokenizer, DescribesItsVocabulary) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, ByteLevelFile().Load());
  EXPECT_EQ(tokenizer->size(), 256 + 6 + 2);
  EXPECT_EQ(tokenizer->Find("Ġthe"), 258);
  EXPECT_EQ(tokenizer->Find("<think>"), 263);
  EXPECT_EQ(tokenizer->Find(" the"), std::nullopt);
  EXPECT_EQ(tokenizer->Bytes(258), " the");
  EXPECT_EQ(tokenizer->Bytes(-1), "");
  EXPECT_EQ(tokenizer->Bytes(tokenizer->size()), "");
  EXPECT_EQ(tokenizer->max_token_bytes(), 7);
}

TEST(Tokenizer, AddsSpecialTokensOnRequest) {
  EXPECT_THAT(Pieces(ByteFallbackFile(), "the", true), ElementsAre("<s>", " the"));
  EXPECT_THAT(Pieces(ByteFallbackFile(), "", true), ElementsAre("<s>"));
  EXPECT_THAT(Pieces(ByteFallbackFile(), ""), IsEmpty());
}

TEST(Tokenizer, NormalizesEachPieceBetweenAddedTokens) {
  EXPECT_THAT(Pieces(ByteFallbackFile(), "the<s>the é"),
              ElementsAre(" the", "<s>", " the", " ", "\xC3", "\xA9"));
}

TEST(Tokenizer, FindsTheLeftmostAddedTokenThenTheLongest) {
  TokenizerFile file = ByteLevelFile();
  file.added_tokens = R"([{"content": "ab"}, {"content": "abc"}, {"content": "bcde"}])";
  EXPECT_THAT(Pieces(file, "abcdeabxbcde"), ElementsAre("abc", "d", "e", "ab", "x", "bcde"));
}

TEST(Tokenizer, HonoursTheFlagsOfAddedTokens) {
  TokenizerFile file = ByteLevelFile();
  file.added_tokens = R"([{"content": "<l>", "lstrip": true}, {"content": "<r>", "rstrip": true},
                          {"content": "on", "single_word": true}])";
  EXPECT_THAT(Pieces(file, "a \t<l> <r>\u3000\nb"), ElementsAre("a", "<l>", " ", "<r>", "b"));
  EXPECT_THAT(Pieces(file, "on,on_"), ElementsAre("on", ",", "o", "n", "_"));
}

TEST(Tokenizer, HandlesUnknownCharactersAsTheModelSays) {
  TokenizerFile file{.tokens = {"?", "a"}};
  file.AddMerge("a", "a");
  EXPECT_THAT(Pieces(file, "axya"), ElementsAre("aa"));
  file.model_options = R"("unk_token": "?")";
  EXPECT_THAT(Pieces(file, "axya"), ElementsAre("a", "?", "?", "a"));
  file.model_options += R"(, "fuse_unk": true)";
  EXPECT_THAT(Pieces(file, "axya"), ElementsAre("a", "?", "a"));
}

TEST(Tokenizer, TakesAWholeWordOnlyIfToldToIgnoreMerges) {
  TokenizerFile file{.tokens = {"a", "b", "ab"}};
  EXPECT_THAT(Pieces(file, "ab"), ElementsAre("a", "b"));
  file.model_options = R"("ignore_merges": true)";
  EXPECT_THAT(Pieces(file, "ab"), ElementsAre("ab"));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, ByteLevelFile().Load());
  for (const char* bad : {"\x80", "\xC3", "\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xE2\x82x",
                          "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_THAT(tokenizer->Encode(absl::StrCat("é", bad), false),
                FailsWith(kInvalid, "not UTF-8 at byte 2"));
  }
}

// A quadratic step, or one of PCRE2's default limits, would never get through these.
TEST(Tokenizer, EncodesLongRuns) {
  constexpr int kCount = 300'000;
  TokenizerFile file = ByteLevelFile();
  file.normalizer = R"({"type": "NFC"})";
  file.added_tokens = R"([{"content": "\t", "rstrip": true}])";
  file.pre_tokenizer = absl::StrCat(R"({"type": "Sequence", "pretokenizers": [)",
                                    SplitBy(R"((?:th|e)+|\s*[\r\n]+|\s+(?!\S)|\s+)"), ", ",
                                    file.pre_tokenizer, "]}");
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, file.Load());
  for (const auto& [unit, num_tokens] :
       {std::pair{" ", 1}, {"\t", 1}, {"the", 1}, {"\u0301\u0323", 4}}) {
    ASSERT_OK_AND_ASSIGN(const auto ids, tokenizer->Encode(Repeat(unit, kCount) + "!", false));
    EXPECT_EQ(ids.size(), num_tokens * kCount + 1) << unit;
  }
}

TEST(Tokenizer, ReportsAPatternThatBacktracksWithoutBound) {
  const TokenizerFile file{.tokens = {"a"}, .pre_tokenizer = SplitBy(R"((?:a|aa)+\d)")};
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, file.Load());
  EXPECT_THAT(tokenizer->Encode(Repeat("a", 100), false), FailsWith(kInvalid, "cannot split"));
}

// The definition of BPE: the first merge in the list that applies anywhere, at its leftmost place.
Strings MergeSlowly(const TokenizerFile& file, const std::string& word) {
  Strings symbols;
  for (const char letter : word) symbols.emplace_back(1, letter);
  for (size_t rank = 0; rank < file.merges.size();) {
    const auto& merge = file.merges[rank++];
    const auto left = std::ranges::adjacent_find(symbols, [&](const auto& a, const auto& b) {
      return a == merge.first && b == merge.second;
    });
    if (left == symbols.end()) continue;
    *left += merge.second;
    symbols.erase(left + 1);
    rank = 0;
  }
  return symbols;
}

TEST(TokenizerProperty, MergesAsTheDefinitionSays) {
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const Strings letters = {"a", "b", "c"};
    TokenizerFile file{.tokens = letters};
    for (int i = 0; i < seed / 2; ++i) {
      const std::string left = file.tokens[random() % (random() % file.tokens.size() + 1)];
      const std::string right = file.tokens[random() % (random() % file.tokens.size() + 1)];
      if (std::ranges::count(file.merges, std::pair(left, right)) == 0) file.AddMerge(left, right);
    }
    std::ranges::shuffle(file.merges, random);
    Strings words = file.tokens;  // Twice each, as the second time comes from the cache.
    words.insert(words.end(), file.tokens.begin(), file.tokens.end());
    for (int i = 0; i < 6; ++i) words.push_back(RandomText(random, letters, 130));
    if (seed % 2 == 1) {  // With every byte covered, words are cut before they are merged.
      std::copy_n(ByteFallbackFile().tokens.begin(), 256, std::back_inserter(file.tokens));
      file.model_options = R"("byte_fallback": true)";
    }
    ASSERT_OK_AND_ASSIGN(const auto tokenizer, file.Load());
    for (const std::string& word : words) {
      ASSERT_OK_AND_ASSIGN(const auto ids, tokenizer->Encode(word, false));
      Strings pieces;
      for (const TokenId id : ids) pieces.push_back(file.tokens[id]);
      ASSERT_EQ(pieces, MergeSlowly(file, word)) << "seed " << seed;
    }
  }
}

TEST(TokenizerProperty, DecodesWhatItEncodedOnAnyThread) {
  for (const TokenizerFile& file : {ByteLevelFile(), ByteFallbackFile()}) {
    ASSERT_OK_AND_ASSIGN(const auto tokenizer, file.Load());
    const auto round_trips = [&](int seed) {
      std::mt19937 random(seed);
      for (int i = 0; i < 300; ++i) {
        const std::string text =
            RandomText(random, {" ", "the", "t", "\n", {'\0'}, "é", "中", "🦜", "Ġ", "<s"}, 20);
        ASSERT_OK_AND_ASSIGN(const auto ids, tokenizer->Encode(text, true));
        ASSERT_EQ(Decode(*tokenizer, ids, true), text);
        ASSERT_LE(text.size(), ids.size() * tokenizer->max_token_bytes());
      }
    };
    const std::jthread other(round_trips, 1);
    round_trips(2);
  }
}

TEST(TokenizerJson, ReadsAFileWithAByteOrderMarkAndCrlf) {
  EXPECT_OK(
      LoadJson("\xEF\xBB\xBF" + absl::StrReplaceAll(ByteLevelFile().Json(), {{"\n", "\r\n"}})));
}

TEST(TokenizerJson, NamesAFileThatIsMissingOrNotJson) {
  EXPECT_THAT(Tokenizer::Load(TempFolder().path()),
              FailsWith(absl::StatusCode::kNotFound, "tokenizer.json"));
  for (const std::string& text : {std::string(), ByteLevelFile().Json().substr(0, 900),
                                  std::string("\"\xFF\""), Repeat("[", 5000) + Repeat("]", 5000)}) {
    EXPECT_THAT(LoadJson(text), FailsWith(kInvalid, "tokenizer.json is not valid JSON"));
  }
  EXPECT_THAT(LoadJson("[]"), FailsWith(kInvalid, "tokenizer.json: expected an object"));
  EXPECT_THAT(LoadJson("{}"), FailsWith(kInvalid, "model: expected an object"));
  EXPECT_THAT(TokenizerFile().Load(), FailsWith(kInvalid, "model.vocab: it has no tokens"));
}

struct Edit {
  const char* from;
  std::string to;
  const char* message;
};

void ExpectRefused(absl::StatusCode code, std::initializer_list<Edit> edits) {
  const std::string json = ByteFallbackFile().Json();
  for (const auto& [from, to, message] : edits) {
    EXPECT_THAT(LoadJson(absl::StrReplaceAll(json, {{from, to}})), FailsWith(code, message)) << to;
  }
}

TEST(TokenizerJson, NamesTheDamagedField) {
  ExpectRefused(
      kInvalid,
      {
          {R"("t": 259)", R"("t": -1)", R"(model.vocab: "t" needs an id from 0 to 2097151)"},
          {R"("t": 259)", R"("t": 2097152)", R"("t" needs an id)"},
          {R"("t": 259)", R"("t": 260)", R"("t" and "h" share id 260)"},
          {R"("t": 259)", R"("h": 259)", R"("h" is listed twice)"},
          {R"(["th", "e"])", R"(["th", "\n"])",
           R"(model.merges: merge 1 needs "\n", which is not in)"},
          {R"(["th", "e"])", R"("e th")", R"(merge 1 needs "eth")"},
          {R"(["th", "e"])", R"("t h e")", "merge 1 is not a pair"},
          {R"(["th", "e"])", R"(["th"])", "merge 1 is not a pair"},
          {R"("unk_token": "<unk>")", R"("unk_token": "?")", R"(model.unk_token: "?" is not in)"},
          {R"("special": true)", R"("special": 1)",
           "added_tokens[0].special: expected true or false"},
          {R"("String": " ")", R"("String": "")",
           "normalizer.normalizers[1].pattern.String: expected"},
          {"[256]", "[266]", "special_tokens.<s>.ids[0]: 266 is over the limit of 265"},
          {R"({"id": "<s>"})", R"({"id": "<b>"})", "special_tokens.<b>: expected an object"},
      });
}

TEST(TokenizerJson, NamesTheUnsupportedComponent) {
  ExpectRefused(
      kUnsupported,
      {
          {R"("fuse_unk": true)", R"("type": "Unigram")",
           R"(model.type: no support for "Unigram")"},
          {R"("fuse_unk": true)", R"("dropout": 0.1)", "dropout"},
          {R"("fuse_unk": true)", R"("end_of_word_suffix": "</w>")", "end_of_word_suffix"},
          {R"("Prepend")", R"("NFKC")", R"(normalizer.normalizers[0].type: no support for "NFKC")"},
          {R"("String": " ")", R"("Regex": " +")", "Replace with a Regex"},
          {R"("pre_tokenizer": null)", R"("pre_tokenizer": {"type": "Whitespace"})", "Whitespace"},
          {R"("TemplateProcessing")", R"("RobertaProcessing")", "RobertaProcessing"},
          {R"("ByteFallback")", R"("WordPiece")", "WordPiece"},
          {R"({"type": "Fuse"},)", "", R"(decoder.decoders[2].type: no support for "Strip")"},
          {R"({"type": "Fuse"},)", Repeat(R"({"type": "Fuse"},)", 14), "more than 16 steps"},
          {R"("content": "▁")", R"("content": "▁▁▁▁▁▁")", "normalizer: no support for steps that"},
          {R"("stop": 0)", R"("stop": 1)", "anything but leading spaces"},
          {R"("decoder")", R"("other")", "without a decoder"},
      });
}

TEST(TokenizerJson, RefusesAPatternThatPcre2WouldMisread) {
  const auto load = [](const char* regex) {
    return TokenizerFile{.tokens = {"a"}, .pre_tokenizer = SplitBy(regex)}.Load();
  };
  for (const auto& [regex, message] : {std::pair{R"(\h+)", R"(\h)"},
                                       {R"(\p{Han})", R"(\p{Han})"},
                                       {"[a[b]]", "[ inside a class"},
                                       {"[a&&b]", "&&"},
                                       {"a{1,3}+", "}+"},
                                       {"a*", "can match empty text"}}) {
    EXPECT_THAT(load(regex), FailsWith(kUnsupported, message));
  }
  EXPECT_THAT(load("(a"), FailsWith(kInvalid, "pre_tokenizer: bad pattern"));
  EXPECT_THAT(load(R"(a\p{L)"), FailsWith(kInvalid, "ends inside an escape"));
}

TEST(TokenizerJsonProperty, ADamagedFileLoadsOrFailsInOneLine) {
  TokenizerFile file = ByteFallbackFile();
  file.tokens.erase(file.tokens.begin(), file.tokens.begin() + 254);
  file.post_processor = absl::StrReplaceAll(file.post_processor, {{"256", "2"}});
  file.pre_tokenizer = SplitBy(R"(\s+|▁)");
  const Strings words = absl::StrSplit(file.Json(), absl::ByAnyChar(" \n"), absl::SkipEmpty());
  std::mt19937 random(1);
  int num_loaded = 0;
  for (int i = 0; i < 400; ++i) {
    // Swapping words that end alike tends to leave the JSON well formed.
    Strings damaged = words;
    const size_t place = random() % words.size();
    do {
      damaged[place] = words[random() % words.size()];
    } while (damaged[place].back() != words[place].back());
    const auto tokenizer = LoadJson(absl::StrJoin(damaged, " "));
    if (!tokenizer.ok()) {
      ASSERT_THAT(Strings(absl::StrSplit(tokenizer.status().message(), '\n')), SizeIs(1));
      continue;
    }
    ++num_loaded;
    ASSERT_OK_AND_ASSIGN(const auto ids, (*tokenizer)->Encode("the <s> é\n<think>", true));
    for (const TokenId id : ids) ASSERT_LT(id, (*tokenizer)->size());
    ASSERT_OK((*tokenizer)->Encode(Decode(**tokenizer, ids, false), false));
  }
  EXPECT_GT(num_loaded, 25);
}

}  // namespace
}  // namespace lockstep
