// Each short cut of the tokenizer against its slow and obvious twin.
#include <algorithm>
#include <map>
#include <thread>

#include <gmock/gmock.h>

#include "tests/support/status.h"
#include "tests/text/small_tokenizers.h"
#include "worker/text/merge_rules.h"
#include "worker/text/regex.h"
#include "worker/text/word_cache.h"
#include "worker/text/word_patterns.h"

namespace lockstep {
namespace {

using Ids = std::vector<TokenId>;
using Strings = std::vector<std::string>;

std::pmr::memory_resource* Heap() { return std::pmr::new_delete_resource(); }

Ids Contents(const IdList& list) { return {list.From(0).begin(), list.From(0).end()}; }

TEST(WordPatterns, TheScannerFindsWhatTheRegularExpressionDoes) {
  const Strings common = {" ", " ",    "\n",   "\r", "\t", "'", "'", "s",
                          "T", "re",   "l",    "L",  "v",  "e", "1", "234",
                          ".", {'\0'}, "\x1c", "é",  "中", "—", "¿", "\u0301"};
  const Strings rare = {"\u00a0", "\u3000", "\u0085", "٣", "½", "ſ", "🦜", "𠮷"};
  using enum WordPattern;
  for (const WordPattern pattern : {kGpt2, kDigitsThenGpt2, kLlama3, kQwen}) {
    ASSERT_EQ(FindWordPattern(RegexOf(pattern)), pattern);
    ASSERT_OK_AND_ASSIGN(const Regex regex, Regex::Compile(RegexOf(pattern)));
    std::mt19937 random(1);
    int num_words = 0;
    for (int i = 0; i < 5000; ++i) {
      Strings pieces(2 + random() % 8);  // Few, so that they form runs.
      for (std::string& piece : pieces) {
        const Strings& pool = random() % 30 == 0 ? rare : common;
        piece = pool[random() % pool.size()];
      }
      const std::string text = pieces[0] + RandomText(random, pieces, 90);
      const uint64_t ends = FindWordEnds(pattern, text);
      if (ends == 0) continue;
      uint64_t expected = 0;
      for (size_t end = 0; expected < ends && (end = regex.Find(text, end)->end) < 64;) {
        expected |= uint64_t{1} << end;
        ++num_words;
      }
      ASSERT_EQ(ends, expected) << RegexOf(pattern) << " on " << testing::PrintToString(text);
    }
    EXPECT_GT(num_words, 40'000);
  }
}

// The definition: the lowest rank that applies anywhere, at its leftmost place.
Ids MergeSlowly(const std::vector<Merge>& merges, Ids symbols) {
  for (size_t rank = 0; rank < merges.size();) {
    const Merge merge = merges[rank++];
    TokenId* const ids = symbols.data();  // Tests are not optimized.
    for (size_t i = 1, size = symbols.size(); i < size; ++i) {
      if (ids[i - 1] != merge.left || ids[i] != merge.right) continue;
      ids[i - 1] = merge.merged;
      symbols.erase(symbols.begin() + static_cast<int>(i));
      rank = 0;
      break;
    }
  }
  return symbols;
}

void ExpectMergedAsDefined(const std::vector<Merge>& merges, const Ids& symbols) {
  IdList ids(Heap());
  MergeRules(merges).Apply(symbols, ids);
  EXPECT_EQ(Contents(ids), MergeSlowly(merges, symbols));
}

TEST(MergeRules, JoinsTheWindowsOfALongWord) {
  std::mt19937 random(1);
  for (int round = 0; round < 30; ++round) {
    std::vector<Merge> merges;
    for (TokenId id = 2; id < 12; ++id) {
      const Merge merge = {static_cast<TokenId>(random() % id), static_cast<TokenId>(random() % id),
                           id};
      const auto is_same = [&](Merge m) { return m.left == merge.left && m.right == merge.right; };
      if (std::ranges::none_of(merges, is_same)) merges.push_back(merge);
    }
    std::ranges::shuffle(merges, random);
    Ids symbols(random() % (round % 10 == 0 ? 3000 : 600));
    for (TokenId& symbol : symbols) symbol = static_cast<TokenId>(random() % 2);
    ExpectMergedAsDefined(merges, symbols);
  }
}

TEST(MergeRules, WidensAWindowThatProvesTooNarrow) {
  std::vector<Merge> doublings;
  for (TokenId id = 0; id < 7; ++id) doublings.push_back({id, id, id + 1});
  ExpectMergedAsDefined(doublings, Ids(1500, 0));

  // These pair off from the right, so the last symbol decides the first token.
  for (const int size : {201, 202, 1101, 1102}) {
    std::vector<Merge> merges;
    for (TokenId id = size - 1; id > 0; --id) merges.push_back({id - 1, id, size + id});
    Ids symbols;
    Ids expected(size % 2, 0);
    for (TokenId id = 0; id < size; ++id) symbols.push_back(id);
    for (TokenId id = size % 2 + 1; id < size; id += 2) expected.push_back(size + id);
    IdList ids(Heap());
    MergeRules(merges).Apply(symbols, ids);
    EXPECT_EQ(Contents(ids), expected);
  }
}

// Merges across the bytes of characters, in any order, try cuts and characters that start whole.
TEST(Bpe, MergesBytesAsTheDefinitionSays) {
  const Strings letters = {"a", " ", "é", "ê", "中", "丮", "亭"};
  for (int seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    TokenizerFile file = ByteLevelFile();
    file.tokens.resize(256);
    file.merges.clear();
    file.pre_tokenizer = R"({"type": "ByteLevel", "use_regex": false})";
    std::vector<Merge> merges;
    const auto encode_slowly = [&](const std::string& text) {
      Ids bytes;
      for (const uint8_t byte : text) bytes.push_back(byte);
      return MergeSlowly(merges, bytes);
    };
    for (int i = 0; i < 25; ++i) {
      const Ids ids = encode_slowly(RandomText(random, letters, 1 + seed % 3));
      if (ids.size() < 2) continue;
      const size_t at = random() % (ids.size() - 1);
      const std::string left = file.tokens[ids[at]];
      const std::string right = file.tokens[ids[at + 1]];
      file.AddMerge(left, right);
      const auto merged = std::ranges::find(file.tokens, left + right) - file.tokens.begin();
      merges.push_back({ids[at], ids[at + 1], static_cast<TokenId>(merged)});
    }
    for (int i = 0; i < seed % 5 * 2; ++i) {
      const size_t a = random() % merges.size();
      const size_t b = random() % merges.size();
      std::swap(merges[a], merges[b]);
      std::swap(file.merges[a], file.merges[b]);
    }
    ASSERT_OK_AND_ASSIGN(const auto tokenizer, file.Load());
    for (int i = 0; i < 30; ++i) {
      const std::string text = RandomText(random, letters, 8);
      ASSERT_EQ(tokenizer->Encode(text, false).value(), encode_slowly(text)) << "seed " << seed;
    }
  }
}

TEST(WordCache, ForgetsWordsButNeverConfusesThem) {
  std::mt19937 random(1);
  std::vector<std::pair<std::string, Ids>> words;
  std::map<std::string, Ids> by_word;
  for (int i = 0; i < 80; ++i) {
    const std::string word = "a" + RandomText(random, {"a", {'\0'}}, i % 8 == 0 ? 300 : 20);
    by_word[word] = Ids(random() % 7, i);
  }
  words.assign(by_word.begin(), by_word.end());
  for (const size_t bytes : {0, 1000, 4000}) {
    WordCache cache(bytes, Heap());
    int num_found = 0;
    for (int i = 0; i < 5000; ++i) {
      const auto& [word, expected] = words[random() % words.size()];
      const std::string text = word + RandomText(random, {"a", "b"}, 30);
      IdList ids(Heap());
      if (cache.Find({text.data(), word.size()}, text.data() + text.size(), ids)) {
        ASSERT_EQ(Contents(ids), expected);
        ++num_found;
      } else {
        cache.Add(word, expected);
      }
    }
    EXPECT_GT(num_found, bytes / 2);
  }
}

// The check is called within Encode, while that holds the shared cache.
TEST(Tokenizer, ChargesACallForTheCacheThatItCannotShare) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, ByteLevelFile().Load());
  std::mt19937 random(1);
  const std::string text = "the" + RandomText(random, {" the", "STOP", "é", " "}, 3000);
  const auto encode = [&](size_t& peak, const std::function<void()>& meanwhile) {
    const MemoryCheck check = [&](size_t bytes) {
      if (std::exchange(peak, bytes) == 0) meanwhile();
      return absl::OkStatus();
    };
    return tokenizer->Encode(text, false, check).value();
  };
  size_t shared_peak = 0;
  size_t own_peak = 0;
  Ids own_ids;
  const Ids ids =
      encode(shared_peak, [&] { std::thread([&] { own_ids = encode(own_peak, [] {}); }).join(); });
  EXPECT_EQ(own_ids, ids);
  EXPECT_GE(shared_peak, 2 * ids.size() * sizeof(TokenId));
  EXPECT_GE(own_peak, shared_peak + text.size());

  const MemoryCheck refuse = [&](size_t bytes) {
    return bytes < shared_peak / 2 ? absl::OkStatus() : absl::ResourceExhaustedError("no room");
  };
  EXPECT_THAT(tokenizer->Encode(text, false, refuse),
              FailsWith(absl::StatusCode::kResourceExhausted, "no room"));
  EXPECT_EQ(tokenizer->Encode(text, false).value(), ids);
}

}  // namespace
}  // namespace lockstep
