#include "worker/text/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include <absl/strings/str_format.h>

#include "worker/text/utf8.h"

namespace lockstep {
namespace {

// Up to this many symbols, a quadratic scan beats a heap.
constexpr size_t kMaxScannedSymbols = 64;

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, std::span<const Merge> merges, Options options)
    : vocabulary_(std::move(vocabulary)),
      options_(options),
      merges_to_itself_(vocabulary_.spellings().size()) {
  const TokenStrings& spellings = vocabulary_.spellings();
  short_chars_.fill(kNoToken);
  for (TokenId id = 0; id < spellings.size(); ++id) {
    absl::string_view spelling = spellings[id];
    if (spelling.empty() || spelling.size() > 2) continue;
    const char32_t code = PopFirstChar(spelling);
    if (spelling.empty()) short_chars_[code] = id;
  }

  fallback_bytes_.fill(kNoToken);
  std::vector<bool> is_fallback(spellings.size());
  for (int byte = 0; options_.byte_fallback && byte < 256; ++byte) {
    if (const auto id = vocabulary_.Find(absl::StrFormat("<0x%02X>", byte))) {
      fallback_bytes_[byte] = *id;
      is_fallback[*id] = true;
    }
  }

  // A cut is judged by the text's bytes, so every symbol that merges must be spelled as the text.
  cuts_words_ = SpellsEveryChar() && !options_.ignore_merges;
  rules_.reserve(merges.size());
  for (uint32_t rank = 0; const auto& [left, right, merged] : merges) {
    rules_[Pair(left, right)] = {rank++, merged};
    joinable_.set(BytePair(spellings[left].back(), spellings[right].front()));
    if (is_fallback[left] || is_fallback[right]) cuts_words_ = false;
  }
}

bool Bpe::SpellsEveryChar() const {
  for (int byte = 0; byte <= 0xF4; ++byte) {
    const bool is_token = byte < 0x80 && short_chars_[byte] != kNoToken;
    if (!is_token && fallback_bytes_[byte] == kNoToken) return false;
  }
  return true;
}

void Bpe::Encode(absl::string_view word, std::pmr::vector<TokenId>& ids) const {
  size_t begin = 0;
  for (size_t i = 1; cuts_words_ && i < word.size(); ++i) {
    if (!joinable_[BytePair(word[i - 1], word[i])] && !IsContinuationByte(word[i])) {
      EncodePart(word.substr(begin, i - begin), ids);
      begin = i;
    }
  }
  EncodePart(word.substr(begin), ids);
}

void Bpe::EncodePart(absl::string_view part, std::pmr::vector<TokenId>& ids) const {
  const std::optional<TokenId> whole = vocabulary_.Find(part);
  if (whole &&
      (options_.ignore_merges || merges_to_itself_[*whole].load(std::memory_order_relaxed))) {
    return ids.push_back(*whole);
  }
  const size_t begin = ids.size();
  AppendChars(part, ids);
  const std::span<TokenId> symbols = std::span(ids).subspan(begin);
  const size_t num_merged = symbols.size() <= kMaxScannedSymbols
                                ? MergeByScanning(symbols)
                                : MergeWithHeap(symbols, ids.get_allocator().resource());
  ids.resize(begin + num_merged);
  if (num_merged == 1 && ids.back() == whole) {
    merges_to_itself_[*whole].store(true, std::memory_order_relaxed);
  }
}

void Bpe::AppendChars(absl::string_view text, std::pmr::vector<TokenId>& ids) const {
  // As in `tokenizers`, fallback bytes overtake an unknown token that is still waiting.
  bool unknown_waits = false;
  const auto flush_unknown = [&] {
    if (std::exchange(unknown_waits, false)) ids.push_back(*options_.unknown);
  };
  const auto has_fallback = [&](uint8_t byte) { return fallback_bytes_[byte] != kNoToken; };
  while (!text.empty()) {
    const absl::string_view bytes = text.substr(0, CharSize(text[0]));
    const char32_t code = PopFirstChar(text);
    const TokenId id = code < short_chars_.size() ? short_chars_[code]
                                                  : vocabulary_.Find(bytes).value_or(kNoToken);
    if (id != kNoToken) {
      flush_unknown();
      ids.push_back(id);
    } else if (std::ranges::all_of(bytes, has_fallback)) {
      for (const uint8_t byte : bytes) ids.push_back(fallback_bytes_[byte]);
    } else if (options_.unknown) {
      if (!options_.fuse_unknown) flush_unknown();
      unknown_waits = true;
    }
  }
  flush_unknown();
}

Bpe::Rule Bpe::FindRule(TokenId left, TokenId right) const {
  const auto found = rules_.find(Pair(left, right));
  return found == rules_.end() ? Rule{} : found->second;
}

size_t Bpe::MergeByScanning(std::span<TokenId> symbols) const {
  size_t size = symbols.size();
  std::array<uint32_t, kMaxScannedSymbols> ranks;  // Of each symbol paired with the next.
  std::array<TokenId, kMaxScannedSymbols> merged;
  const auto look_up = [&](size_t i) {
    const Rule rule = FindRule(symbols[i], symbols[i + 1]);
    ranks[i] = rule.rank;
    merged[i] = rule.merged;
  };
  for (size_t i = 0; i + 1 < size; ++i) look_up(i);
  while (size > 1) {
    const size_t best = std::min_element(&ranks[0], &ranks[size - 1]) - &ranks[0];
    if (ranks[best] == kNoRank) break;
    symbols[best] = merged[best];
    --size;
    for (size_t i = best + 1; i < size; ++i) symbols[i] = symbols[i + 1];
    for (size_t i = best + 1; i + 1 < size; ++i) {
      ranks[i] = ranks[i + 1];
      merged[i] = merged[i + 1];
    }
    if (best > 0) look_up(best - 1);
    if (best + 1 < size) look_up(best);
  }
  return size;
}

size_t Bpe::MergeWithHeap(std::span<TokenId> symbols, std::pmr::memory_resource* memory) const {
  struct Link {
    int previous;
    int next;
    Rule rule;  // For this symbol paired with the next.
  };
  const int size = static_cast<int>(symbols.size());
  std::pmr::vector<Link> links(size, memory);
  std::pmr::vector<uint64_t> heap(memory);
  heap.reserve(2 * symbols.size());  // A merge takes out one candidate, and adds at most two.
  // Holds Pair(rank, position): the lowest rank comes first, and the leftmost of equals.
  std::priority_queue<uint64_t, std::pmr::vector<uint64_t>, std::greater<>> candidates(
      std::greater<>(), std::move(heap));
  const auto look_up = [&](int i) {
    links[i].rule = links[i].next < size ? FindRule(symbols[i], symbols[links[i].next]) : Rule{};
    if (links[i].rule.rank != kNoRank) candidates.push(Pair(links[i].rule.rank, i));
  };
  for (int i = 0; i < size; ++i) {
    links[i] = {.previous = i - 1, .next = i + 1};
    look_up(i);
  }
  while (!candidates.empty()) {
    const uint64_t candidate = candidates.top();
    candidates.pop();
    const int left = static_cast<int>(candidate & UINT32_MAX);
    Link& link = links[left];
    if (candidate != Pair(link.rule.rank, left)) continue;  // One of its symbols has changed.
    symbols[left] = link.rule.merged;
    symbols[link.next] = kNoToken;
    links[link.next].rule = {};
    link.next = links[link.next].next;
    if (link.next < size) links[link.next].previous = left;
    if (link.previous >= 0) look_up(link.previous);
    look_up(left);
  }
  return std::remove(symbols.begin(), symbols.end(), kNoToken) - symbols.begin();
}

}  // namespace lockstep
