#include "worker/text/bpe.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "worker/base/utf8.h"
#include "worker/text/byte_level.h"

namespace lockstep {

Bpe::Bpe(Vocabulary vocabulary, std::span<const Merge> merges, Options options)
    : vocabulary_(std::move(vocabulary)), options_(options), rules_(merges) {
  const TokenStrings& spellings = vocabulary_.spellings();
  short_chars_.fill(kNoToken);
  for (TokenId id = 0; id < spellings.size(); ++id) {
    absl::string_view spelling = spellings[id];
    if (spelling.empty() || spelling.size() > 2) continue;
    const char32_t code = PopFirstChar(spelling);
    if (spelling.empty()) short_chars_[code] = id;
  }
  fallback_bytes_.fill(kNoToken);
  for (int byte = 0; options_.byte_fallback && byte < 256; ++byte) {
    fallback_bytes_[byte] = vocabulary_.Find(absl::StrFormat("<0x%02X>", byte)).value_or(kNoToken);
  }
  for (int byte = 0; byte < 256; ++byte) byte_tokens_[byte] = short_chars_[kCharOfByte[byte]];
  if (options_.byte_level) whole_chars_.emplace(spellings, byte_tokens_, merges, rules_);
  FindCuts(merges);
}

// A cut is judged by the text's bytes, so the symbols beside it must be spelled as the text is.
void Bpe::FindCuts(std::span<const Merge> merges) {
  if (options_.ignore_merges || (!options_.byte_level && !SpellsEveryChar())) return;
  const auto has_token = [&](int byte) { return byte_tokens_[byte] != kNoToken; };
  for (int left = 0; left < 256; ++left) {
    for (int right = 0; right < 256; ++right) {
      cuts_[BytePair(left, right)] = options_.byte_level
                                         ? has_token(left) && has_token(right)
                                         : !IsContinuationByte(static_cast<char>(right));
    }
  }
  const TokenStrings& spellings = vocabulary_.spellings();
  std::vector<bool> is_fallback(spellings.size());
  for (const TokenId id : fallback_bytes_) {
    if (id != kNoToken) is_fallback[id] = true;
  }
  for (const Merge& merge : merges) {
    if (is_fallback[merge.left] || is_fallback[merge.right]) {
      cuts_.reset();
      return;
    }
    const absl::string_view left = spellings[merge.left];
    const absl::string_view right = spellings[merge.right];
    const std::optional<uint32_t> joint =
        options_.byte_level ? JointOf(left, right) : BytePair(left.back(), right.front());
    if (joint) cuts_.reset(*joint);
  }
}

bool Bpe::SpellsEveryChar() const {
  for (int byte = 0; byte <= 0xF4; ++byte) {
    const bool is_token = byte < 0x80 && short_chars_[byte] != kNoToken;
    if (!is_token && fallback_bytes_[byte] == kNoToken) return false;
  }
  return true;
}

void Bpe::Encode(Words words, Work& work) const {
  WordCache& cache = work.cache;
  const char* const limit = words.text.end();
  words.ForEach([&](absl::string_view word) { cache.Prefetch(word, limit); });
  words.ForEach([&](absl::string_view word) {
    if (!cache.Find(word, limit, work.ids)) EncodeWord(word, limit, work);
  });
}

void Bpe::Prime(WordCache& cache) const {
  if (!options_.byte_level) return;
  const TokenStrings& spellings = vocabulary_.spellings();
  Work work{cache, IdList(std::pmr::new_delete_resource())};
  for (TokenId id = std::min<size_t>(spellings.size(), cache.max_words()); id-- > 0;) {
    const std::optional<std::string> word = BytesOf(spellings[id]);
    if (word && !word->empty()) Encode({*word}, work);
    work.ids.Truncate(0);
  }
}

void Bpe::EncodeWord(absl::string_view word, const char* limit, Work& work) const {
  const size_t first_id = work.ids.size();
  for (size_t begin = 0, end = 1; end <= word.size(); ++end) {
    if (end < word.size() && !cuts_[BytePair(word[end - 1], word[end])]) continue;
    const absl::string_view part(word.data() + begin, end - begin);
    if (part.size() == word.size()) return EncodePart(word, work);
    if (!work.cache.Find(part, limit, work.ids)) EncodePart(part, work);
    begin = end;
  }
  work.cache.Add(word, work.ids.From(first_id));
}

void Bpe::EncodePart(absl::string_view part, Work& work) const {
  const size_t first_id = work.ids.size();
  if (const auto whole =
          options_.ignore_merges ? FindWhole(part, work.ids.memory()) : std::nullopt) {
    work.ids.Append(*whole);
  } else {
    work.symbols.Truncate(0);
    options_.byte_level ? AppendBytes(part, work.symbols) : AppendChars(part, work.symbols);
    rules_.Apply(work.symbols.From(0), work.ids);
  }
  work.cache.Add(part, work.ids.From(first_id));
}

std::optional<TokenId> Bpe::FindWhole(absl::string_view word,
                                      std::pmr::memory_resource* memory) const {
  if (word.size() > vocabulary_.max_spelling_bytes()) return std::nullopt;
  return vocabulary_.Find(options_.byte_level ? SpelledBytes(word, memory).text() : word);
}

void Bpe::AppendBytes(absl::string_view word, IdList& symbols) const {
  TokenId* const out = symbols.Spare(word.size());
  size_t num_symbols = 0;
  for (size_t at = 0; at < word.size();) {
    const TokenId whole = whole_chars_->Find(word, at);
    const TokenId id = whole != kNoToken ? whole : byte_tokens_[static_cast<uint8_t>(word[at])];
    if (id == kNoToken) return AppendChars(SpelledBytes(word, symbols.memory()).text(), symbols);
    out[num_symbols++] = id;
    at += whole != kNoToken ? CharSize(word[at]) : 1;
  }
  symbols.Extend(num_symbols);
}

void Bpe::AppendChars(absl::string_view spelling, IdList& symbols) const {
  // As in `tokenizers`, fallback bytes overtake an unknown token that is still waiting.
  bool unknown_waits = false;
  const auto flush_unknown = [&] {
    if (std::exchange(unknown_waits, false)) symbols.Append(*options_.unknown);
  };
  const auto has_fallback = [&](uint8_t byte) { return fallback_bytes_[byte] != kNoToken; };
  while (!spelling.empty()) {
    const absl::string_view bytes = spelling.substr(0, CharSize(spelling[0]));
    const char32_t code = PopFirstChar(spelling);
    const TokenId id = code < short_chars_.size() ? short_chars_[code]
                                                  : vocabulary_.Find(bytes).value_or(kNoToken);
    if (id != kNoToken) {
      flush_unknown();
      symbols.Append(id);
    } else if (std::ranges::all_of(bytes, has_fallback)) {
      for (const uint8_t byte : bytes) symbols.Append(fallback_bytes_[byte]);
    } else if (options_.unknown) {
      if (!options_.fuse_unknown) flush_unknown();
      unknown_waits = true;
    }
  }
  flush_unknown();
}

}  // namespace lockstep
