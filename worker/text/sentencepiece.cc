#include "worker/text/sentencepiece.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <google/protobuf/unknown_field_set.h>

#include "worker/base/file.h"
#include "worker/base/status.h"
#include "worker/base/utf8.h"

namespace lockstep {
namespace {

using google::protobuf::UnknownField;

constexpr char kSpaceMark[] = "▁";

// SentencePiece's own limit is 512 characters. Finding a piece's merges is quadratic in its size.
constexpr size_t kMaxPieceBytes = 2048;

// The numbers of the fields that we read, in the four messages of sentencepiece_model.proto.
enum ModelField { kPieces = 1, kTrainer = 2, kNormalizer = 3 };
enum PieceField { kText = 1, kScore = 2, kType = 3 };
enum TrainerField {
  kModelType = 3,
  kSpacesEndWords = 24,
  kByteFallback = 35,
  kBosPiece = 46,
  kEosPiece = 47,
};
enum NormalizerField {
  kCharacterMap = 2,
  kAddDummyPrefix = 3,
  kRemoveExtraSpaces = 4,
  kEscapeSpaces = 5,
};

enum ModelType { kUnigram = 1, kBpe = 2 };
enum PieceType { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4 };

// A protocol buffer, read without its schema.
class Message {
 public:
  bool Parse(std::string_view bytes) {
    return fields_.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  }

  std::vector<const UnknownField*> All(int number, UnknownField::Type type) const {
    std::vector<const UnknownField*> found;
    for (int i = 0; i < fields_.field_count(); ++i) {
      const UnknownField& field = fields_.field(i);
      if (field.number() == number && field.type() == type) found.push_back(&field);
    }
    return found;
  }

  uint64_t Number(int number, uint64_t if_absent) const {
    const auto found = All(number, UnknownField::TYPE_VARINT);
    return found.empty() ? if_absent : found.back()->varint();
  }

  float Float(int number) const {
    const auto found = All(number, UnknownField::TYPE_FIXED32);
    return found.empty() ? 0 : std::bit_cast<float>(found.back()->fixed32());
  }

  std::string Bytes(int number, const char* if_absent = "") const {
    const auto found = All(number, UnknownField::TYPE_LENGTH_DELIMITED);
    return found.empty() ? if_absent : std::string(found.back()->length_delimited());
  }

 private:
  google::protobuf::UnknownFieldSet fields_;
};

struct Piece {
  std::string text;
  float score;
  uint64_t type;
};

absl::Status Unsupported(absl::string_view what) {
  return absl::UnimplementedError(
      absl::StrCat("no support for ", what, "; lockstep reads SentencePiece's BPE models, without ",
                   "normalization, or a tokenizer.json beside this file"));
}

absl::Status CheckSupported(const Message& trainer, const Message& normalizer) {
  if (const uint64_t type = trainer.Number(kModelType, kUnigram); type != kBpe) {
    return Unsupported(type == kUnigram ? "a unigram model" : "a model of words or characters");
  }
  if (trainer.Number(kSpacesEndWords, false)) return Unsupported("treat_whitespace_as_suffix");
  if (!normalizer.Bytes(kCharacterMap).empty()) return Unsupported("a precompiled_charsmap");
  if (normalizer.Number(kRemoveExtraSpaces, true)) return Unsupported("remove_extra_whitespaces");
  if (!normalizer.Number(kEscapeSpaces, true)) return Unsupported("escape_whitespaces=false");
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Piece>> ReadPieces(const Message& model) {
  std::vector<Piece> pieces;
  for (const UnknownField* field : model.All(kPieces, UnknownField::TYPE_LENGTH_DELIMITED)) {
    Message message;
    const bool parsed = message.Parse(field->length_delimited());
    Piece piece{message.Bytes(kText), message.Float(kScore), message.Number(kType, kNormal)};
    if (!parsed || piece.text.empty() || piece.text.size() > kMaxPieceBytes ||
        ValidUtf8Size(piece.text) < piece.text.size() || std::isnan(piece.score)) {
      return InvalidArgument("piece ", pieces.size(), " is damaged; download the file again");
    }
    pieces.push_back(std::move(piece));
  }
  if (pieces.empty() || pieces.size() > Vocabulary::kMaxId) {
    return InvalidArgument("it has ", pieces.size(), " pieces, not 1 to ", Vocabulary::kMaxId);
  }
  return pieces;
}

// SentencePiece joins the two neighbours that make the piece with the highest score. So each way to
// split a piece in two is a merge.
std::vector<Merge> FindMerges(const std::vector<Piece>& pieces, const Vocabulary& vocabulary) {
  const auto is_normal = [&](std::optional<TokenId> id) {
    return id && pieces[*id].type == kNormal;
  };
  std::vector<Merge> merges;
  for (TokenId id = 0; id < std::ssize(pieces); ++id) {
    const absl::string_view text = pieces[id].text;
    for (size_t at = CharSize(text[0]); is_normal(id) && at < text.size();
         at += CharSize(text[at])) {
      const std::optional<TokenId> left = vocabulary.Find(text.substr(0, at));
      if (!is_normal(left)) continue;
      const std::optional<TokenId> right = vocabulary.Find(text.substr(at));
      if (is_normal(right)) merges.push_back({*left, *right, id});
    }
  }
  // Runs of spaces all score alike, and grow from the left.
  std::ranges::sort(merges, std::greater(), [&](const Merge& merge) {
    return std::tuple(pieces[merge.merged].score, pieces[merge.left].text.size(),
                      pieces[merge.right].text.size(), -merge.merged);
  });
  return merges;
}

// With `legacy`, the text after an added token gets a mark too, as SentencePiece sees it alone.
void MarkSpaces(bool adds_prefix, bool legacy, TokenizerSpec& spec) {
  if (adds_prefix && legacy) spec.normalizer.steps.emplace_back(Normalizer::Prepend{kSpaceMark});
  spec.normalizer.steps.emplace_back(Normalizer::Replace{" ", kSpaceMark});
  if (adds_prefix && !legacy) {
    spec.pre_tokenizer.steps.emplace_back(
        PreTokenizer::MarkSpaces{kSpaceMark, PreTokenizer::MarkSpaces::kAtStartOfInput});
  }
  spec.decoder_rules.replacements.steps.emplace_back(Normalizer::Replace{kSpaceMark, " "});
  spec.decoder_rules.num_stripped_spaces = adds_prefix ? 1 : 0;
  for (AddedToken& token : spec.added_tokens) token.normalized &= !adds_prefix;
}

absl::StatusOr<TokenizerSpec> Parse(const std::string& bytes, TokenizerConfig& config) {
  // Llama 3 keeps lines of base 64 under the same file name. They start with "!", of rank 0.
  if (absl::StartsWith(bytes, "IQ== 0")) return Unsupported("a tiktoken file");
  Message model;
  Message trainer;
  Message normalizer;
  if (!model.Parse(bytes) || !trainer.Parse(model.Bytes(kTrainer)) ||
      !normalizer.Parse(model.Bytes(kNormalizer)) || model.Bytes(kTrainer).empty()) {
    return InvalidArgument("it is not a SentencePiece model; download it again");
  }
  RETURN_IF_ERROR(CheckSupported(trainer, normalizer));
  ASSIGN_OR_RETURN(const std::vector<Piece> pieces, ReadPieces(model));

  TokenizerSpec spec{.vocabulary = Vocabulary(pieces.size())};
  spec.bpe_options.fuse_unknown = true;
  spec.bpe_options.byte_fallback = trainer.Number(kByteFallback, false) != 0;
  spec.decoder_rules.byte_fallback = spec.bpe_options.byte_fallback;
  for (TokenId id = 0; id < std::ssize(pieces); ++id) {
    const auto& [text, score, type] = pieces[id];
    RETURN_IF_ERROR(spec.vocabulary.Add(text, id));
    if (type == kUnknown) spec.bpe_options.unknown = id;
    if (type == kUserDefined) spec.whole_tokens.push_back(id);
    if (type == kUnknown || type == kControl) {
      config.other_special_tokens.push_back({.content = text, .special = true});
    }
  }
  spec.merges = FindMerges(pieces, spec.vocabulary);

  config.SetDefault("bos_token", trainer.Bytes(kBosPiece, "<s>"), spec.vocabulary);
  config.SetDefault("eos_token", trainer.Bytes(kEosPiece, "</s>"), spec.vocabulary);
  // These models learned to expect it, and it was the default when such folders were saved.
  config.add_bos_token = config.add_bos_token.value_or(true);
  config.AddTokensTo(spec);
  MarkSpaces(normalizer.Number(kAddDummyPrefix, true) && config.add_prefix_space.value_or(true),
             config.legacy.value_or(true), spec);
  return spec;
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadSentencePiece(const std::filesystem::path& path,
                                                TokenizerConfig config) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadTextFile(path));
  absl::StatusOr<TokenizerSpec> spec = Parse(bytes, config);
  if (!spec.ok()) return WithContext(path.string(), spec.status());
  return spec;
}

}  // namespace lockstep
