#include "worker/text/merge_rules.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <queue>
#include <utility>

#include <glog/logging.h>

#include "worker/base/huge_pages.h"
#include "worker/text/byte_block.h"

namespace lockstep {
namespace {

// Up to this many symbols, a quadratic scan beats a heap.
constexpr uint32_t kScannedSymbols = 64;

// Far more than the longest token of a real vocabulary, and still within the first-level cache.
constexpr size_t kWideWindowSymbols = 1024;

// The pairs of neighbours in a short word, by the place of their left symbol.
class PairQueue {
 public:
  struct Pair {
    uint32_t rank;
    uint32_t place;
  };

  explicit PairQueue(size_t num_places) : num_places_(num_places) {
    keys_.fill(KeyOf({MergeRules::kNoRank, 0}));
  }

  void Set(Pair pair) { keys_[pair.place] = KeyOf(pair); }

  // The lowest rank, and the leftmost of equals.
  Pair Front() const {
    using Lanes = float __attribute__((vector_size(16)));
    const auto least_of = [](Lanes a, Lanes b) { return a < b ? a : b; };
    const auto least_of_eight = [&](size_t first) {
      std::array<Lanes, 2> halves;
      std::memcpy(&halves, &keys_[first], sizeof(halves));
      return least_of(halves[0], halves[1]);
    };
    Lanes least = least_of_eight(0);
    for (size_t i = 8; i < num_places_; i += 8) least = least_of(least, least_of_eight(i));
    least = least_of(least, __builtin_shufflevector(least, least, 2, 3, 0, 1));
    least = least_of(least, __builtin_shufflevector(least, least, 1, 0, 3, 2));
    const uint32_t bits = std::bit_cast<uint32_t>(float{least[0]}) - kOne;
    return {bits / kScannedSymbols, bits % kScannedSymbols};
  }

 private:
  // Positive floats are ordered as their bits are, and every x86-64 can take their least at once.
  static constexpr uint32_t kOne = std::bit_cast<uint32_t>(1.0F);
  static float KeyOf(Pair pair) {
    return std::bit_cast<float>(kOne + pair.rank * kScannedSymbols + pair.place);
  }

  size_t num_places_;
  std::array<float, kScannedSymbols> keys_;
};

}  // namespace

MergeRules::MergeRules(std::span<const Merge> merges)
    : num_homes_(merges.size() / 4 + 1),
      buckets_(num_homes_ + 8, HugePageMemory()),
      filter_(num_homes_ + 1),
      merged_(merges.size() + 1) {
  CHECK_LE(merges.size(), kMaxMerges);
  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const uint64_t rule = Rule(merges[rank].left, merges[rank].right, rank);
    const auto is_its_place = [&](uint64_t other) {
      return other == kNoRule || (other ^ rule) <= kNoRank;
    };
    const auto [home, marks] = PlaceOf(rule);
    filter_[home] |= marks;
    for (size_t bucket = home;; ++bucket) {
      if (bucket + 1 == buckets_.size()) buckets_.emplace_back();
      auto& rules = buckets_[bucket].rules;
      if (auto* const place = std::ranges::find_if(rules, is_its_place); place != rules.end()) {
        *place = rule;
        break;
      }
    }
    merged_[rank] = merges[rank].merged;
  }
}

void MergeRules::Apply(std::span<const TokenId> symbols, IdList& ids) const {
  if (symbols.empty()) return;
  const std::span<TokenId> tokens(ids.Spare(symbols.size()), symbols.size());
  MergeInto(tokens, symbols, ids.memory());
  size_t num_tokens = 0;
  for (const TokenId id : tokens) {  // Unlike std::remove, with no branch to miss.
    tokens[num_tokens] = id;
    num_tokens += id != kNoToken;
  }
  ids.Extend(num_tokens);
}

void MergeRules::MergeInto(std::span<TokenId> tokens, std::span<const TokenId> symbols,
                           std::pmr::memory_resource* memory) const {
  const bool is_short = symbols.size() <= kScannedSymbols;
  if (!is_short && MergeInWindows(tokens, symbols, memory)) return;
  std::ranges::copy(symbols, tokens.begin());
  is_short ? MergeByScanning(tokens) : MergeWithHeap(tokens, memory);
}

// Tokens are the encoding of their text exactly if each two neighbours are the encoding of theirs:
// the first merge across a boundary would happen between those two alone as well. So a long word is
// merged a window at a time. Each starts at a token some way before the end of the last, and if
// that token comes out the same, the two results fit together.
bool MergeRules::MergeInWindows(std::span<TokenId> tokens, std::span<const TokenId> symbols,
                                std::pmr::memory_resource* memory) const {
  const size_t width = symbols.size() > kWideWindowSymbols ? kWideWindowSymbols : kScannedSymbols;
  for (TokenId shared = kNoToken;;) {
    const size_t size = std::min(width, symbols.size());
    MergeInto(tokens.first(size), symbols.first(size), memory);
    if (shared != kNoToken && tokens[0] != shared) return false;
    if (size == symbols.size()) return true;

    size_t next = width - width / 5;
    while (tokens[next] == kNoToken) --next;
    if (next < width / 4) return false;
    shared = tokens[next];
    tokens = tokens.subspan(next);
    symbols = symbols.subspan(next);
  }
}

void MergeRules::MergeByScanning(std::span<TokenId> symbols) const {
  PairQueue pairs(symbols.size());
  const auto look_up = [&](uint32_t left, uint32_t right) {
    const uint32_t rank = RankOf(symbols[left], symbols[right]);
    pairs.Set({rank, left});
    __builtin_prefetch(&merged_[std::min<size_t>(rank, merged_.size() - 1)]);
  };
  for (uint32_t i = 1; i < symbols.size(); ++i) look_up(i - 1, i);

  uint64_t places = ~uint64_t{0} >> (64 - symbols.size());  // Those that still hold a symbol.
  while (true) {
    const auto [rank, left] = pairs.Front();
    if (rank == kNoRank) return;
    const uint64_t before = places & BitsBelow(left);
    uint64_t after = places & ~BitsBelow(left + 1);
    const uint32_t right = std::countr_zero(after);
    after &= after - 1;
    places ^= uint64_t{1} << right;
    symbols[left] = merged_[rank];
    symbols[right] = kNoToken;
    pairs.Set({kNoRank, left});
    pairs.Set({kNoRank, right});
    if (before != 0) look_up(std::bit_width(before) - 1, left);
    if (after != 0) look_up(left, std::countr_zero(after));
  }
}

void MergeRules::MergeWithHeap(std::span<TokenId> symbols,
                               std::pmr::memory_resource* memory) const {
  struct Link {
    int previous;
    int next;
    uint32_t rank;  // Of this symbol paired with the next.
  };
  const int size = static_cast<int>(symbols.size());
  std::pmr::vector<Link> links(size, memory);
  std::pmr::vector<uint64_t> heap(memory);
  heap.reserve(2 * symbols.size());  // A merge takes out one candidate, and adds at most two.
  // Holds ranks above places: the lowest rank comes first, and the leftmost of equals.
  std::priority_queue<uint64_t, std::pmr::vector<uint64_t>, std::greater<>> candidates(
      std::greater<>(), std::move(heap));
  const auto look_up = [&](int i) {
    links[i].rank = links[i].next < size ? RankOf(symbols[i], symbols[links[i].next]) : kNoRank;
    if (links[i].rank != kNoRank) candidates.push(uint64_t{links[i].rank} << 32 | i);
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
    if (candidate >> 32 != link.rank) continue;  // One of its symbols has changed.
    symbols[left] = merged_[link.rank];
    symbols[link.next] = kNoToken;
    links[link.next].rank = kNoRank;
    link.next = links[link.next].next;
    if (link.next < size) links[link.next].previous = left;
    if (link.previous >= 0) look_up(link.previous);
    look_up(left);
  }
}

}  // namespace lockstep
