#include "worker/text/tokenizer.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <memory_resource>
#include <mutex>
#include <utility>

#include <absl/container/flat_hash_map.h>
#include <simdjson.h>

#include "worker/base/huge_pages.h"
#include "worker/base/status.h"
#include "worker/base/utf8.h"
#include "worker/text/tokenizer_folder.h"
#include "worker/text/tokenizer_spec.h"

namespace lockstep {
namespace {

// The memory plan allows a tokenizer 128 bytes a token. Spellings and tables take up to 50, and the
// cache has what the merges leave. Beyond 4 MiB it gains little, as it leaves the processor's own.
size_t SharedCacheBytes(int64_t num_tokens, int64_t num_merges) {
  const int64_t left = 76 * num_tokens - MergeRules::kBytesPerMerge * num_merges;
  return std::min<int64_t>(std::max(left, 16 * num_tokens), 4 << 20);
}

// For a call that finds the shared cache in use.
constexpr size_t kMaxOwnCacheBytes = 256 << 10;

class GaugedMemory final : public std::pmr::memory_resource {
 public:
  explicit GaugedMemory(MemoryGauge& gauge) : gauge_(gauge) {}

 private:
  void* do_allocate(size_t bytes, size_t alignment) override {
    gauge_.Grow(bytes);
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }

  void do_deallocate(void* data, size_t bytes, size_t alignment) override {
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
    gauge_.Shrink(bytes);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  MemoryGauge& gauge_;
};

// Spelling bytes as the last step is left to Bpe, which need not do it for the words it knows.
TokenizerSpec Streamlined(TokenizerSpec spec) {
  auto& steps = spec.pre_tokenizer.steps;
  if (!steps.empty() && std::holds_alternative<PreTokenizer::SpellBytes>(steps.back())) {
    steps.pop_back();
    spec.bpe_options.byte_level = true;
  }
  return spec;
}

}  // namespace

struct Tokenizer::Stages {
  explicit Stages(TokenizerSpec spec);

  // `text` lies between added tokens that match before normalization.
  absl::Status EncodePiece(absl::string_view text, bool starts_input, Bpe::Work& work) const;

  // In the order in which a text meets them.
  AddedTokenFinder raw_tokens;
  Normalizer normalizer;
  AddedTokenFinder normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  TokenDecoder decoder;

  absl::flat_hash_map<std::string, TokenId> added_ids;
  size_t max_normalized_token_bytes = 4;  // An unknown token stands for any character.

  // It changes no result. Whoever holds the mutex uses it, and nobody waits for that.
  mutable std::mutex cache_mutex;
  mutable WordCache cache;
};

Tokenizer::Stages::Stages(TokenizerSpec spec)
    : normalizer(std::move(spec.normalizer)),
      pre_tokenizer(std::move(spec.pre_tokenizer)),
      bpe(std::move(spec.vocabulary), spec.merges, spec.bpe_options),
      prefix(std::move(spec.prefix)),
      suffix(std::move(spec.suffix)),
      decoder(std::move(spec.decoder_rules)),
      cache(SharedCacheBytes(bpe.vocabulary().num_tokens(), std::ssize(spec.merges)),
            HugePageMemory()) {
  const TokenStrings& spellings = bpe.vocabulary().spellings();
  const bool char_per_byte = spec.bpe_options.byte_level || pre_tokenizer.SpellsBytes();
  for (TokenId id = 0; id < spellings.size(); ++id) {
    const absl::string_view spelling = spellings[id];
    decoder.Set(id, spelling, /*special=*/false);
    const size_t excess = char_per_byte ? std::ranges::count_if(spelling, IsContinuationByte) : 0;
    max_normalized_token_bytes = std::max(max_normalized_token_bytes, spelling.size() - excess);
  }
  std::pmr::string storage;
  for (const AddedToken& token : spec.added_tokens) {
    const absl::string_view spelling =
        token.normalized ? normalizer.Apply(token.content, storage) : token.content;
    (token.normalized ? normalized_tokens : raw_tokens).Add(spelling, token);
    decoder.Set(token.id, spelling, token.special);
    added_ids.emplace(token.content, token.id);
    max_normalized_token_bytes = std::max(max_normalized_token_bytes, spelling.size());
  }
  for (const TokenId id : spec.whole_tokens) normalized_tokens.Add(spellings[id], {.id = id});
}

absl::Status Tokenizer::Stages::EncodePiece(absl::string_view text, bool starts_input,
                                            Bpe::Work& work) const {
  std::pmr::memory_resource* const memory = work.ids.memory();
  std::pmr::string storage(memory);
  const absl::string_view normalized = normalizer.Apply(text, storage);
  return normalized_tokens.Encode(normalized, work.ids, [&](absl::string_view part) {
    return pre_tokenizer.Apply(part, starts_input && part.data() == normalized.data(), memory,
                               [&](Words words) { bpe.Encode(words, work); });
  });
}

bool Tokenizer::Exists(const std::filesystem::path& folder) {
  return FindTokenizerFile(folder, "").ok();
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(TokenizerSpec spec, ReadTokenizerFiles(folder));
  return std::make_unique<Tokenizer>(std::move(spec));
}

Tokenizer::Tokenizer(TokenizerSpec spec)
    : stages_(std::make_unique<Stages>(Streamlined(std::move(spec)))) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<TokenId>> Tokenizer::Encode(absl::string_view text,
                                                       bool add_special_tokens,
                                                       const MemoryCheck& check) const {
  // Normalizing can triple a text, and positions within a word are 32-bit.
  constexpr size_t kMaxTextBytes = 256 << 20;
  if (text.size() > kMaxTextBytes) {
    return InvalidArgument("the text has ", text.size(), " bytes; the limit is ", kMaxTextBytes);
  }
  if (!simdjson::validate_utf8(text.data(), text.size())) {
    return InvalidArgument("the text is not UTF-8 at byte ", ValidUtf8Size(text));
  }
  MemoryGauge gauge(check);
  GaugedMemory memory(gauge);
  try {
    const std::unique_lock lock(stages_->cache_mutex, std::try_to_lock);
    std::optional<WordCache> own_cache;
    if (!lock) own_cache.emplace(std::min(2 * text.size(), kMaxOwnCacheBytes), &memory);
    Bpe::Work work{.cache = lock ? stages_->cache : *own_cache, .ids = IdList(&memory)};
    work.ids.Spare(text.size() / 4);  // About what prose needs.

    if (add_special_tokens) work.ids.Append(stages_->prefix);
    RETURN_IF_ERROR(stages_->raw_tokens.Encode(text, work.ids, [&](absl::string_view piece) {
      return stages_->EncodePiece(piece, piece.data() == text.data(), work);
    }));
    if (add_special_tokens) work.ids.Append(stages_->suffix);
    const std::span<const TokenId> ids = work.ids.From(0);
    gauge.Grow(ids.size() * sizeof(TokenId));
    return std::vector<TokenId>(ids.begin(), ids.end());
  } catch (const MemoryGauge::Refusal& refusal) {
    return refusal.status;
  }
}

void Tokenizer::Prime() const {
  const std::scoped_lock lock(stages_->cache_mutex);
  stages_->bpe.Prime(stages_->cache);
}

std::optional<TokenId> Tokenizer::Find(absl::string_view token) const {
  const auto added = stages_->added_ids.find(token);
  return added != stages_->added_ids.end() ? added->second : stages_->bpe.vocabulary().Find(token);
}

int Tokenizer::size() const { return stages_->decoder.size(); }

int Tokenizer::max_token_bytes() const {
  const double bytes = stages_->normalizer.MaxShrinkage() * stages_->max_normalized_token_bytes;
  return static_cast<int>(std::min<double>(std::ceil(bytes), INT_MAX));
}

absl::string_view Tokenizer::Bytes(TokenId id) const { return stages_->decoder.Bytes(id); }

bool Tokenizer::IsSpecial(TokenId id) const { return stages_->decoder.IsSpecial(id); }

const TokenDecoder& Tokenizer::decoder() const { return stages_->decoder; }

}  // namespace lockstep
