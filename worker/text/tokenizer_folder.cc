#include "worker/text/tokenizer_folder.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/text/sentencepiece.h"
#include "worker/text/tokenizer_config.h"
#include "worker/text/tokenizer_json.h"
#include "worker/text/word_patterns.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The older forms leave part of the algorithm to a Python class, and any other could differ.
absl::Status CheckClass(const fs::path& file, absl::string_view name,
                        std::initializer_list<absl::string_view> known) {
  if (std::ranges::count(known, name) > 0) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat(file.string(), ": ",
                   name.empty() ? "tokenizer_config.json names no tokenizer_class"
                                : absl::StrCat("no support for the tokenizer_class ", Quoted(name)),
                   " (lockstep reads ", absl::StrJoin(known, ", "),
                   "); add a tokenizer.json, which transformers' save_pretrained writes"));
}

absl::string_view ByteLevelClass(const TokenizerConfig& config) {
  if (!config.class_name.empty()) return config.class_name;
  const std::string& type = config.model_type;
  if (type == "qwen2" || type == "qwen3") return "Qwen2Tokenizer";
  return type.empty() || type == "gpt2" || type == "opt" ? "GPT2Tokenizer" : "";
}

absl::StatusOr<Merge> ParseMerge(absl::string_view line, const Vocabulary& vocabulary) {
  const std::vector<absl::string_view> parts = absl::StrSplit(line, ' ');
  if (parts.size() != 2) return InvalidArgument(Quoted(line), " is not a pair of tokens");
  const auto find = [&](absl::string_view token) -> absl::StatusOr<TokenId> {
    if (const std::optional<TokenId> id = vocabulary.Find(token)) return *id;
    return InvalidArgument(Quoted(token), " is not in vocab.json");
  };
  Merge merge{};
  ASSIGN_OR_RETURN(merge.left, find(parts[0]));
  ASSIGN_OR_RETURN(merge.right, find(parts[1]));
  ASSIGN_OR_RETURN(merge.merged, find(absl::StrCat(parts[0], parts[1])));
  return merge;
}

absl::StatusOr<std::vector<Merge>> ReadMergesTxt(const fs::path& path,
                                                 const Vocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  std::vector<Merge> merges;
  int line_number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++line_number;
    line = absl::StripAsciiWhitespace(line);  // The byte-level alphabet has none of it.
    // There are no comments: "# #" is a merge.
    if (line.empty() || (merges.empty() && absl::StartsWith(line, "#version"))) continue;
    const absl::StatusOr<Merge> merge = ParseMerge(line, vocabulary);
    if (!merge.ok()) {
      return WithContext(absl::StrCat(path.string(), ": line ", line_number), merge.status());
    }
    merges.push_back(*merge);
  }
  if (text.empty()) return InvalidArgument(path.string(), " is empty; download it again");
  return merges;
}

absl::StatusOr<TokenizerSpec> ReadVocabAndMerges(const fs::path& folder, TokenizerConfig config) {
  const absl::string_view name = ByteLevelClass(config);
  RETURN_IF_ERROR(CheckClass(folder / "vocab.json", name, {"GPT2Tokenizer", "Qwen2Tokenizer"}));
  const bool is_qwen = name == "Qwen2Tokenizer";

  TokenizerSpec spec{.decoder_rules = {.byte_level = true}};
  ASSIGN_OR_RETURN(spec.vocabulary, ReadVocabJson(folder / "vocab.json"));
  ASSIGN_OR_RETURN(spec.merges, ReadMergesTxt(folder / "merges.txt", spec.vocabulary));

  if (is_qwen) spec.normalizer.steps.emplace_back(Normalizer::Nfc{});
  auto& steps = spec.pre_tokenizer.steps;
  steps.emplace_back(
      PreTokenizer::Split::IntoWords(is_qwen ? WordPattern::kQwen : WordPattern::kGpt2));
  if (config.add_prefix_space.value_or(false)) {
    // Qwen's class gives the space to each word.
    steps.emplace(is_qwen ? steps.end() : steps.begin(), PreTokenizer::MarkSpaces{.mark = " "});
  }
  steps.emplace_back(PreTokenizer::SpellBytes{});

  for (const char* role : {"unk_token", "eos_token", is_qwen ? "pad_token" : "bos_token"}) {
    config.SetDefault(role, "<|endoftext|>", spec.vocabulary);
  }
  config.AddTokensTo(spec);
  return spec;
}

absl::StatusOr<TokenizerSpec> ReadAnyForm(const fs::path& folder) {
  ASSIGN_OR_RETURN(const fs::path path, FindTokenizerFile(folder, folder.string()));
  if (path.filename() == "tokenizer.json") return ReadTokenizerJson(path);
  ASSIGN_OR_RETURN(TokenizerConfig config, TokenizerConfig::Read(folder));
  if (path.filename() == "vocab.json") return ReadVocabAndMerges(folder, std::move(config));

  if (!config.class_name.empty()) {
    RETURN_IF_ERROR(CheckClass(path, config.class_name,
                               {"LlamaTokenizer", "LLaMATokenizer", "CodeLlamaTokenizer",
                                "GemmaTokenizer", "PreTrainedTokenizer", "TokenizersBackend"}));
  }
  return ReadSentencePiece(path, std::move(config));
}

}  // namespace

absl::StatusOr<fs::path> FindTokenizerFile(const fs::path& folder, absl::string_view name) {
  const auto has = [&](const char* file) { return IsPresent(folder / file); };
  if (has("tokenizer.json")) return folder / "tokenizer.json";
  if (has("vocab.json") && has("merges.txt")) return folder / "vocab.json";
  if (has("tokenizer.model")) return folder / "tokenizer.model";
  for (const auto& [half, other] :
       {std::pair{"vocab.json", "merges.txt"}, std::pair{"merges.txt", "vocab.json"}}) {
    if (!has(half)) continue;
    return absl::NotFoundError(
        absl::StrCat(name, " has ", half, " but not its ", other, "; download or copy that too"));
  }
  return absl::NotFoundError(
      absl::StrCat(name, " has no tokenizer.json, vocab.json with merges.txt, or tokenizer.model; ",
                   "transformers' save_pretrained writes one"));
}

absl::StatusOr<TokenizerSpec> ReadTokenizerFiles(const fs::path& folder) {
  ASSIGN_OR_RETURN(TokenizerSpec spec, ReadAnyForm(folder));
  if (spec.merges.size() > MergeRules::kMaxMerges) {
    return InvalidArgument("the tokenizer of ", folder.string(), " has ", spec.merges.size(),
                           " merges; the limit is ", MergeRules::kMaxMerges);
  }
  return spec;
}

}  // namespace lockstep
