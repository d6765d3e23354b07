#include "worker/text/tokenizer_json.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>

#include <absl/container/flat_hash_map.h>
#include <simdjson.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/text/json_field.h"
#include "worker/text/word_patterns.h"

namespace lockstep {
namespace {

using Split = PreTokenizer::Split;
using MarkSpaces = PreTokenizer::MarkSpaces;

// Pre-tokenizing recurses through its steps. Published files have a handful.
constexpr size_t kMaxSteps = 16;

// A component is null, one step, or a Sequence of components listed under `list_key`.
std::vector<JsonField> Steps(const JsonField& component, absl::string_view list_key) {
  if (!component) return {};
  if (component["type"].String() != "Sequence") return {component};
  std::vector<JsonField> steps;
  for (const JsonField& item : component[list_key].Items()) {
    std::ranges::move(Steps(item, list_key), std::back_inserter(steps));
  }
  if (steps.size() > kMaxSteps) {
    component.Unsupported(absl::StrCat("more than ", kMaxSteps, " steps"));
    steps.clear();
  }
  return steps;
}

absl::string_view NonEmptyString(const JsonField& field) {
  if (field.String().empty()) field.Invalid("expected a string that is not empty");
  return field.String();
}

Normalizer::Replace ReadReplace(const JsonField& step) {
  if (step["pattern"]["Regex"]) step.Unsupported("Replace with a Regex pattern");
  return {std::string(NonEmptyString(step["pattern"]["String"])),
          std::string(step["content"].String())};
}

// Replacements can feed on each other, and they run on every token at load.
void CheckGrowth(const JsonField& component, const Normalizer& normalizer) {
  constexpr int kMaxGrowth = 64;
  if (!component.failed() && normalizer.MaxGrowth() > kMaxGrowth) {
    component.Unsupported(
        absl::StrCat("steps that make a text over ", kMaxGrowth, " times longer"));
  }
}

Normalizer ReadNormalizer(const JsonField& component) {
  Normalizer normalizer;
  for (const JsonField& step : Steps(component, "normalizers")) {
    const absl::string_view type = step["type"].String();
    if (type == "NFC") {
      normalizer.steps.emplace_back(Normalizer::Nfc{});
    } else if (type == "Prepend") {
      normalizer.steps.emplace_back(Normalizer::Prepend{std::string(step["prepend"].String())});
    } else if (type == "Replace") {
      normalizer.steps.emplace_back(ReadReplace(step));
    } else {
      step["type"].NoneOf("NFC, Prepend, Replace");
    }
  }
  CheckGrowth(component, normalizer);
  return normalizer;
}

MarkSpaces::Prepend ReadPrependScheme(const JsonField& metaspace) {
  if (!metaspace["add_prefix_space"].Bool(true)) return MarkSpaces::kNever;  // Older files.
  const JsonField scheme = metaspace["prepend_scheme"];
  if (!scheme) return MarkSpaces::kAlways;
  return static_cast<MarkSpaces::Prepend>(scheme.OneOf({"always", "first", "never"}));
}

void ReadByteLevel(const JsonField& step, bool follows_single_digits, PreTokenizer& result) {
  const bool adds_space = step["add_prefix_space"].Bool();
  if (adds_space) result.steps.emplace_back(MarkSpaces{.mark = " "});
  if (step["use_regex"].Bool(true)) {
    const bool takes_digits = follows_single_digits && !adds_space;
    if (takes_digits) result.steps.pop_back();
    result.steps.emplace_back(
        Split::IntoWords(takes_digits ? WordPattern::kDigitsThenGpt2 : WordPattern::kGpt2));
  }
  result.steps.emplace_back(PreTokenizer::SpellBytes{});
}

PreTokenizer ReadPreTokenizer(const JsonField& component) {
  PreTokenizer result;
  bool follows_single_digits = false;
  for (const JsonField& step : Steps(component, "pretokenizers")) {
    const auto split = [&](absl::StatusOr<Regex> regex, Split::Behavior behavior) {
      if (!step.Check(regex.status())) return;
      result.steps.emplace_back(Split{*std::move(regex), behavior, step["invert"].Bool()});
    };
    const absl::string_view type = step["type"].String();
    if (type == "Split") {
      const JsonField pattern = step["pattern"];
      const auto behavior = static_cast<Split::Behavior>(step["behavior"].OneOf(
          {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"}));
      if (!pattern["Regex"]) {
        split(Regex::Literal(NonEmptyString(pattern["String"])), behavior);
      } else if (const auto known = FindWordPattern(pattern["Regex"].String());
                 known && behavior == Split::kIsolated) {
        result.steps.emplace_back(Split::IntoWords(*known));
      } else {
        split(Regex::Compile(pattern["Regex"].String()), behavior);
      }
    } else if (type == "Digits") {
      split(Regex::Compile(R"(\p{N})"),
            step["individual_digits"].Bool() ? Split::kIsolated : Split::kContiguous);
    } else if (type == "ByteLevel") {
      ReadByteLevel(step, follows_single_digits, result);
    } else if (type == "Metaspace") {
      const std::string mark(NonEmptyString(step["replacement"]));
      result.steps.emplace_back(MarkSpaces{mark, ReadPrependScheme(step)});
      if (step["split"].Bool(true)) split(Regex::Literal(mark), Split::kMergedWithNext);
    } else {
      step["type"].NoneOf("ByteLevel, Digits, Metaspace, Split");
    }
    follows_single_digits = type == "Digits" && step["individual_digits"].Bool();
  }
  return result;
}

// The vocabulary and the merges are nearly all of the file, so these two readers use simdjson
// directly, and build no path for each entry.
Vocabulary ReadVocabulary(const JsonField& field) {
  const auto entries = field.Get<simdjson::dom::object>("an object");
  if (field.failed()) return Vocabulary();
  Vocabulary vocabulary(entries.size());
  for (const auto [spelling, value] : entries) {
    uint64_t id = 0;
    if (value.get(id) || id > Vocabulary::kMaxId) {
      field.Invalid(Quoted(ToAbsl(spelling)), " needs an id from 0 to ", Vocabulary::kMaxId);
      break;
    }
    if (!field.Check(vocabulary.Add(ToAbsl(spelling), static_cast<TokenId>(id)))) break;
  }
  if (vocabulary.num_tokens() == 0) field.Invalid("it has no tokens");
  return vocabulary;
}

// A merge is "left right" or ["left", "right"].
bool ReadMergeParts(simdjson::dom::element merge, std::string_view& left, std::string_view& right) {
  if (std::string_view both; !merge.get(both)) {
    const size_t space = both.find(' ');
    left = both.substr(0, space);
    right = both.substr(space + 1);
    return space != std::string_view::npos && right.find(' ') == std::string_view::npos;
  }
  simdjson::dom::array pair;
  return !merge.get(pair) && pair.size() == 2 && !pair.at(0).get(left) && !pair.at(1).get(right);
}

std::vector<Merge> ReadMerges(const JsonField& field, const Vocabulary& vocabulary) {
  std::vector<Merge> merges;
  const auto entries = field.Get<simdjson::dom::array>("a list");
  if (field.failed()) return merges;
  merges.reserve(entries.size());
  const auto find = [&](std::string_view spelling) {
    const std::optional<TokenId> id = vocabulary.Find(ToAbsl(spelling));
    if (!id) {
      field.Invalid("merge ", merges.size(), " needs ", Quoted(ToAbsl(spelling)),
                    ", which is not in the vocabulary");
    }
    return id.value_or(0);
  };
  std::string merged;
  for (const simdjson::dom::element entry : entries) {
    std::string_view left;
    std::string_view right;
    if (!ReadMergeParts(entry, left, right)) {
      field.Invalid("merge ", merges.size(), " is not a pair of tokens");
    }
    if (field.failed()) break;
    merges.push_back({find(left), find(right), find(merged.assign(left).append(right))});
  }
  return merges;
}

void ReadModel(const JsonField& model, TokenizerSpec& spec) {
  if (model["type"]) model["type"].OneOf({"BPE"});
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[affix] && !model[affix].String().empty()) model.Unsupported(affix);
  }
  if (model["dropout"] && model["dropout"].Get<double>("a number") != 0) {
    model.Unsupported("dropout");
  }
  spec.vocabulary = ReadVocabulary(model["vocab"]);
  spec.merges = ReadMerges(model["merges"], spec.vocabulary);
  spec.bpe_options = {.byte_fallback = model["byte_fallback"].Bool(),
                      .fuse_unknown = model["fuse_unk"].Bool(),
                      .ignore_merges = model["ignore_merges"].Bool()};
  if (const JsonField unknown = model["unk_token"]) {
    spec.bpe_options.unknown = spec.vocabulary.Find(unknown.String());
    // A byte-level vocabulary can do without the one it names.
    if (!spec.bpe_options.unknown && !spec.pre_tokenizer.SpellsBytes()) {
      unknown.Invalid(Quoted(unknown.String()), " is not in the vocabulary");
    }
  }
}

// Like `tokenizers`, this ignores the ids in the list: a token that the vocabulary lacks takes the
// next id.
std::vector<AddedToken> ReadAddedTokens(const JsonField& list, const Vocabulary& vocabulary) {
  std::vector<AddedToken> tokens;
  if (!list) return tokens;
  absl::flat_hash_map<absl::string_view, size_t> positions;
  TokenId next_id = vocabulary.num_tokens();
  for (const JsonField& item : list.Items()) {
    const absl::string_view content = item["content"].String();
    if (content.empty()) continue;
    const auto [position, is_new] = positions.try_emplace(content, tokens.size());
    if (is_new) {
      const std::optional<TokenId> known = vocabulary.Find(content);
      tokens.push_back({.content = std::string(content), .id = known ? *known : next_id++});
    }
    AddedToken& token = tokens[position->second];
    token.special = item["special"].Bool();
    token.normalized = item["normalized"].Bool();
    token.single_word = item["single_word"].Bool();
    token.lstrip = item["lstrip"].Bool();
    token.rstrip = item["rstrip"].Bool();
  }
  return tokens;
}

void ReadTemplate(const JsonField& step, TokenizerSpec& spec) {
  TokenId max_id = spec.vocabulary.spellings().size() - 1;
  for (const AddedToken& token : spec.added_tokens) max_id = std::max(max_id, token.id);
  std::vector<TokenId> before;
  int num_texts = 0;
  for (const JsonField& item : step["single"].Items()) {
    if (item["Sequence"]) {
      ++num_texts;
      continue;
    }
    const absl::string_view name = item["SpecialToken"]["id"].String();
    for (const JsonField& id : step["special_tokens"][name]["ids"].Items()) {
      (num_texts == 0 ? before : spec.suffix).push_back(id.Int(max_id));
    }
  }
  if (num_texts != 1) step["single"].Unsupported("a template without exactly one Sequence");
  spec.prefix.insert(spec.prefix.begin(), before.begin(), before.end());
}

void ReadPostProcessor(const JsonField& component, TokenizerSpec& spec) {
  for (const JsonField& step : Steps(component, "processors")) {
    const absl::string_view type = step["type"].String();
    if (type == "TemplateProcessing") {
      ReadTemplate(step, spec);
    } else if (type != "ByteLevel") {  // That one changes only offsets.
      step["type"].NoneOf("ByteLevel, TemplateProcessing");
    }
  }
}

// Only orders that can be decoded one token at a time are read.
DecoderRules ReadDecoder(const JsonField& component) {
  if (!component) component.Unsupported("a tokenizer without a decoder");
  DecoderRules rules;
  bool is_fused = false;
  for (const JsonField& step : Steps(component, "decoders")) {
    const absl::string_view type = step["type"].String();
    const bool has_spellings = !is_fused && !rules.byte_fallback;
    if (type == "Replace" && has_spellings) {
      rules.replacements.steps.emplace_back(ReadReplace(step));
    } else if (type == "ByteLevel" && has_spellings) {
      rules.byte_level = is_fused = true;
    } else if (type == "ByteFallback" && has_spellings) {
      rules.byte_fallback = true;
    } else if (type == "Fuse") {
      is_fused = true;
    } else if (type == "Strip" && is_fused) {
      constexpr int kMaxStripped = 1024;
      if (step["content"].String() != " " || step["stop"].Int(kMaxStripped) != 0) {
        step.Unsupported("Strip of anything but leading spaces");
      }
      rules.num_stripped_spaces += step["start"].Int(kMaxStripped);
    } else {
      step["type"].NoneOf("Replace, ByteLevel or ByteFallback, Fuse, Strip, in that order");
    }
  }
  CheckGrowth(component, rules.replacements);
  return rules;
}

absl::Status Parse(const std::filesystem::path& path, simdjson::dom::document& document) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  const size_t size = text.size();
  text.resize(size + simdjson::SIMDJSON_PADDING);  // It reads past the end.
  simdjson::dom::parser parser;
  const auto error =
      parser.parse_into_document(document, text.data(), size, /*realloc_if_needed=*/false).error();
  if (error) {
    return InvalidArgument(path.string(), " is not valid JSON (", simdjson::error_message(error),
                           "); download it again");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadTokenizerJson(const std::filesystem::path& path) {
  simdjson::dom::document document;
  RETURN_IF_ERROR(Parse(path, document));
  absl::Status status;
  const JsonField root(document.root(), status);
  TokenizerSpec spec;
  spec.normalizer = ReadNormalizer(root["normalizer"]);
  spec.pre_tokenizer = ReadPreTokenizer(root["pre_tokenizer"]);
  ReadModel(root["model"], spec);
  spec.added_tokens = ReadAddedTokens(root["added_tokens"], spec.vocabulary);
  ReadPostProcessor(root["post_processor"], spec);
  spec.decoder_rules = ReadDecoder(root["decoder"]);
  if (!status.ok()) return WithContext(path.string(), status);
  return spec;
}

absl::StatusOr<Vocabulary> ReadVocabJson(const std::filesystem::path& path) {
  simdjson::dom::document document;
  RETURN_IF_ERROR(Parse(path, document));
  absl::Status status;
  Vocabulary vocabulary = ReadVocabulary(JsonField(document.root(), status));
  if (!status.ok()) return WithContext(path.string(), status);
  return vocabulary;
}

}  // namespace lockstep
