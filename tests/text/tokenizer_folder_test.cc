// What goes wrong in folders without tokenizer.json. test_tokenizer_files.py checks their ids.
#include <map>

#include <gmock/gmock.h>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/text/small_tokenizers.h"
#include "worker/base/utf8.h"
#include "worker/text/detokenizer.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using Files = std::map<std::string, std::string>;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr auto kUnsupported = absl::StatusCode::kUnimplemented;
constexpr char kConfig[] = "tokenizer_config.json";

absl::StatusOr<std::unique_ptr<Tokenizer>> Load(Files files, const Files& changes = {}) {
  for (const auto& [name, contents] : changes) files[name] = contents;
  const TempFolder folder;
  for (const auto& [name, contents] : files) folder.Write(name, contents);
  return Tokenizer::Load(folder.path());
}

Files Gpt2Files() {
  return {{"vocab.json", R"({"a": 0, "#": 1, "Ġ": 2, "##": 3, "Ġa": 4, "</s>": 5})"},
          {"merges.txt", "#version: 0.2\n# #\nĠ a\n"},
          {kConfig, R"({"add_bos_token": true, "bos_token": {"content": "</s>"}})"},
          {"added_tokens.json", R"({"<x>": 9})"}};
}

// A field of a protocol buffer that holds under 128 bytes.
std::string Field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}
std::string Field(int number, char value) { return {static_cast<char>(number << 3), value}; }

std::string Piece(const std::string& text, char type = 1) {
  return Field(1, Field(1, text) + Field(3, type));
}

Files SentencePieceFiles(const std::string& more_pieces = "", char model_type = 2,
                         const std::string& normalizer = Field(4, '\0')) {
  const std::string pieces = Piece("<unk>", 2) + Piece("<s>", 3) + Piece("[free]", 3) + Piece("▁") +
                             Piece("a") + Piece("▁a") + more_pieces;
  return {{"tokenizer.model", pieces + Field(2, Field(3, model_type)) + Field(3, normalizer)}};
}

TEST(TokenizerFolder, ExistsInAnyWholeForm) {
  for (const char* name : {"tokenizer.json", "merges.txt", "tokenizer.model"}) {
    const TempFolder folder;
    folder.Write("vocab.json", "{}");
    EXPECT_FALSE(Tokenizer::Exists(folder.path()));
    folder.Write(name, "");
    EXPECT_TRUE(Tokenizer::Exists(folder.path()));
  }
}

TEST(TokenizerFolder, ReadsMergesWithOrWithoutAHeader) {
  for (const char* merges : {"# #\nĠ a", "\xEF\xBB\xBF#version: 0.2\r\n\r\n# # \r\nĠ a\r\n\r\n"}) {
    ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(Gpt2Files(), {{"merges.txt", merges}}));
    EXPECT_THAT(tokenizer->Encode("## a<x>", true).value(), ElementsAre(5, 3, 4, 9));
  }
}

TEST(TokenizerFolder, TakesTheClassFromTheModelIfNoneIsNamed) {
  const auto count_tokens = [](const char* config) {
    const Files files = {
        {"config.json", config}, {"vocab.json", R"({"1": 0, "11": 1})"}, {"merges.txt", "1 1"}};
    return Load(files).value()->Encode("11", false)->size();
  };
  EXPECT_EQ(count_tokens(R"({"model_type": "opt"})"), 1);
  EXPECT_EQ(count_tokens(R"({"model_type": "qwen3"})"), 2);
  EXPECT_EQ(count_tokens(R"({"model_type": "qwen3", "tokenizer_class": "GPT2TokenizerFast"})"), 1);
}

TEST(TokenizerFolder, RenamesAPlaceholderAndDropsThePrefixOnRequest) {
  const char* config = R"({"add_prefix_space": false, "added_tokens_decoder": {"2": "<tool>"}})";
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(SentencePieceFiles(), {{kConfig, config}}));
  EXPECT_THAT(tokenizer->Encode("a<tool> a??", true).value(), ElementsAre(1, 4, 2, 5, 0));
  EXPECT_EQ(Decode(*tokenizer, std::vector{1, 5, 2}, true), " a<tool>");
}

TEST(TokenizerFolder, EvenAnEmptyAddedTokensDecoderHidesTheOlderFiles) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer,
                       Load(Gpt2Files(), {{kConfig, R"({"added_tokens_decoder": {}})"}}));
  EXPECT_EQ(tokenizer->Find("<x>"), std::nullopt);
}

TEST(TokenizerFolder, NamesTheDamage) {
  for (const auto& [name, contents, message] : {
           std::tuple{"merges.txt", "# #\n\na\n", R"(merges.txt: line 3: "a" is not a pair)"},
           {"merges.txt", "", "merges.txt is empty"},
           {"merges.txt", "a a", R"(line 1: "aa" is not in vocab.json)"},
           {"vocab.json", "[]", "vocab.json: expected an object"},
           {"vocab.json", "{", "vocab.json is not valid JSON"},
           {kConfig, R"({"add_bos_token": "yes"})", R"("add_bos_token": type must be boolean)"},
           {kConfig, R"({"added_tokens_decoder": {"x": "y"}})", R"("x" is not an id from 0 to)"},
           {"added_tokens.json", R"({"<x>": -1})",
            R"(added_tokens.json: "<x>": "-1" is not an id)"},
           {"special_tokens_map.json", R"({"eos_token": {}})", "key 'content' not found"},
       }) {
    EXPECT_THAT(Load(Gpt2Files(), {{name, contents}}), FailsWith(kInvalid, message));
  }
  const std::string model = SentencePieceFiles().at("tokenizer.model");
  for (const std::string& bytes : {std::string(), model.substr(0, 20), Piece("a"),
                                   std::string("version https://git-lfs.github.com/spec/v1\n")}) {
    EXPECT_THAT(Load({{"tokenizer.model", bytes}}),
                FailsWith(kInvalid, "tokenizer.model: it is not a SentencePiece model"));
  }
  EXPECT_THAT(Load(SentencePieceFiles(Piece("\xFF"))), FailsWith(kInvalid, "piece 6 is damaged"));
  EXPECT_THAT(Load(SentencePieceFiles(Piece("a"))), FailsWith(kInvalid, "is listed twice"));
}

TEST(TokenizerFolder, RefusesWhatItCouldNotMatch) {
  const Files roberta = {{kConfig, R"({"tokenizer_class": "RobertaTokenizer"})"}};
  EXPECT_THAT(Load(Gpt2Files(), roberta), FailsWith(kUnsupported, "RobertaTokenizer"));
  EXPECT_THAT(Load(SentencePieceFiles(), roberta), FailsWith(kUnsupported, "RobertaTokenizer"));
  EXPECT_THAT(Load(Gpt2Files(), {{"config.json", R"({"model_type": "llama"})"}}),
              FailsWith(kUnsupported, "names no tokenizer_class"));
  EXPECT_THAT(Load(SentencePieceFiles("", 1)), FailsWith(kUnsupported, "a unigram model"));
  EXPECT_THAT(Load(SentencePieceFiles("", 2, "")), FailsWith(kUnsupported, "extra_whitespaces"));
  EXPECT_THAT(Load(SentencePieceFiles("", 2, Field(2, "map"))),
              FailsWith(kUnsupported, "charsmap"));
  EXPECT_THAT(Load({{"tokenizer.model", "IQ== 0\nIg== 1\n"}}), FailsWith(kUnsupported, "tiktoken"));
}

TEST(TokenizerFolderProperty, ADamagedFolderWorksOrFailsInOneLine) {
  std::mt19937 random(1);
  int num_loaded = 0;
  for (int i = 0; i < 600; ++i) {
    Files files = i % 2 == 0 ? Gpt2Files() : SentencePieceFiles();
    std::string& bytes =
        std::next(files.begin(), static_cast<int>(random() % files.size()))->second;
    const std::string part = bytes.substr(random() % bytes.size(), random() % 3);
    bytes.replace(random() % bytes.size(), part.size(), part);
    const auto tokenizer = Load(files);
    if (!tokenizer.ok()) {
      ASSERT_EQ(ExitCode(tokenizer.status()), 2);
      ASSERT_FALSE(absl::StrContains(tokenizer.status().message(), '\n'));
      continue;
    }
    ++num_loaded;
    const std::string text = RandomText(random, {"a", " ", "#", "<s>", "</s>", "<x>", "中"}, 12);
    ASSERT_OK_AND_ASSIGN(const auto ids, (*tokenizer)->Encode(text, true));
    Detokenizer detokenizer(**tokenizer, {});
    std::string joined;
    for (const TokenId id : ids) {
      ASSERT_LT(id, (*tokenizer)->size());
      joined += detokenizer.Push(id);
      ASSERT_EQ(ValidUtf8Size(joined), joined.size());
    }
    ASSERT_EQ(joined + detokenizer.Flush(), Decode(**tokenizer, ids, true));
  }
  EXPECT_GT(num_loaded, 150);
}

}  // namespace
}  // namespace lockstep
