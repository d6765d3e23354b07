// An input is a text and then a folder: each file starts with a line "==> NAME". The folder is
// refused, or it encodes the text and streams it back. Without files, a built-in vocabulary must
// give back the very text, and the scanner must split it as the regular expressions do.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

#include "tests/fuzz/support.h"
#include "worker/base/utf8.h"
#include "worker/text/byte_level.h"
#include "worker/text/detokenizer.h"
#include "worker/text/tokenizer_spec.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::array kFileNames = {"tokenizer.json",
                                   "vocab.json",
                                   "merges.txt",
                                   "tokenizer.model",
                                   "added_tokens.json",
                                   "config.json",
                                   "tokenizer_config.json",
                                   "special_tokens_map.json"};

absl::StatusOr<std::unique_ptr<Tokenizer>> Load(std::span<const absl::string_view> files) {
  const fs::path folder = fs::temp_directory_path() / absl::StrCat("tokenizer-fuzzer-", getpid());
  fs::create_directory(folder);
  for (const absl::string_view file : files) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(file, absl::MaxSplits('\n', 1));
    if (std::ranges::count(kFileNames, parts.first) > 0) {
      std::ofstream(folder / parts.first, std::ios::binary) << parts.second;
    }
  }
  absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = Tokenizer::Load(folder);
  fs::remove_all(folder);
  if (tokenizer.ok()) (*tokenizer)->Prime();
  return tokenizer;
}

// Every byte, and merges within characters, across them and into long runs.
TokenizerSpec BuiltInSpec() {
  TokenizerSpec spec;
  spec.pre_tokenizer.steps.emplace_back(PreTokenizer::Split::IntoWords(WordPattern::kLlama3));
  spec.pre_tokenizer.steps.emplace_back(PreTokenizer::SpellBytes{});
  spec.decoder_rules.byte_level = true;
  const auto id_of = [&](absl::string_view bytes) {
    const SpelledBytes spelling(bytes, std::pmr::new_delete_resource());
    if (!spec.vocabulary.Find(spelling.text())) {
      CHECK(spec.vocabulary.Add(spelling.text(), spec.vocabulary.num_tokens()).ok());
    }
    return spec.vocabulary.Find(spelling.text()).value();
  };
  for (int byte = 0; byte < 256; ++byte) id_of(std::string(1, static_cast<char>(byte)));
  for (const std::string& word :
       std::vector<std::string>{"é", " 中", "中文", "the", std::string(90, ' ')}) {
    for (size_t size = 1; size < word.size(); ++size) {
      spec.merges.push_back({id_of(word.substr(0, size)), id_of(word.substr(size, 1)),
                             id_of(word.substr(0, size + 1))});
    }
  }
  return spec;
}

void CheckScanner(absl::string_view text) {
  using enum WordPattern;
  static const std::array splits = {
      PreTokenizer::Split::IntoWords(kGpt2), PreTokenizer::Split::IntoWords(kDigitsThenGpt2),
      PreTokenizer::Split::IntoWords(kLlama3), PreTokenizer::Split::IntoWords(kQwen)};
  for (const PreTokenizer::Split& split : splits) {
    const uint64_t ends = FindWordEnds(split.word_pattern.value(), text);
    if (ends == 0) continue;
    Words{text, ends}.ForEach([&](absl::string_view word) {
      CHECK_EQ(split.regex.Find(text, word.begin() - text.begin())->end, word.end() - text.begin());
    });
  }
}

// Returns the text of the ids.
std::string CheckStream(const Tokenizer& tokenizer, const std::vector<TokenId>& ids) {
  Detokenizer detokenizer(tokenizer, {.skip_special_tokens = false});
  std::string joined;
  const auto take = [&](const std::string& piece) {
    CHECK_EQ(ValidUtf8Size(piece), piece.size());
    joined += piece;
  };
  for (const TokenId id : ids) {
    CHECK(id >= 0 && id < tokenizer.size());
    take(detokenizer.Push(id));
  }
  take(detokenizer.Flush());
  CHECK_EQ(joined, Decode(tokenizer, ids, /*skip_special_tokens=*/false));
  return joined;
}

void CheckBuiltIn(absl::string_view text) {
  static const Tokenizer tokenizer(BuiltInSpec());
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  CheckStream(tokenizer, {bytes, bytes + text.size()});  // A byte is its own id.
  text = text.substr(0, ValidUtf8Size(text));
  CHECK_EQ(CheckStream(tokenizer, tokenizer.Encode(text, true).value()), text);
  if (!text.empty()) CheckScanner(text);
}

void CheckFolder(absl::string_view text, std::span<const absl::string_view> files) {
  const auto tokenizer = Load(files);
  if (!tokenizer.ok()) return CheckRefusal(tokenizer.status());
  const MemoryCheck check = [](size_t bytes) {
    return bytes < (1 << 20) ? absl::OkStatus() : InvalidArgument("the text grows too much");
  };
  const auto ids = (*tokenizer)->Encode(text, true, check);
  if (!ids.ok()) return CheckRefusal(ids.status());
  CheckStream(**tokenizer, *ids);
  CHECK((*tokenizer)->Encode(text, true).value() == *ids) << "the cache changes the ids";
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::vector<absl::string_view> parts = absl::StrSplit(AsText(data, size), "\n==> ");
  if (parts.size() == 1) {
    CheckBuiltIn(parts[0]);
  } else {
    CheckFolder(parts[0], std::span(parts).subspan(1));
  }
  return 0;
}

}  // namespace lockstep
