#include "worker/text/whole_chars.h"

#include <algorithm>
#include <optional>
#include <string>

#include "worker/base/utf8.h"

namespace lockstep {
namespace {

// The rank by which two or three `symbols` have merged into one, if they do.
std::optional<uint32_t> LastRank(std::span<const TokenId> symbols, const MergeRules& rules) {
  uint32_t rank = rules.RankOf(symbols[0], symbols[1]);
  if (symbols.size() == 3) {
    const uint32_t right_rank = rules.RankOf(symbols[1], symbols[2]);
    if (right_rank < rank) {
      rank = std::max(right_rank, rules.RankOf(symbols[0], rules.MergedBy(right_rank)));
    } else if (rank != MergeRules::kNoRank) {
      rank = std::max(rank, rules.RankOf(rules.MergedBy(rank), symbols[2]));
    }
  }
  return rank == MergeRules::kNoRank ? std::nullopt : std::optional(rank);
}

}  // namespace

WholeChars::WholeChars(const TokenStrings& spellings, std::span<const TokenId, 256> byte_tokens,
                       std::span<const Merge> merges, const MergeRules& rules)
    : chars_(1), places_(1 << 16), theft_ranks_(1 << 16, MergeRules::kNoRank) {
  std::vector<uint32_t> first_use(spellings.size(), MergeRules::kNoRank);
  for (uint32_t rank = merges.size(); rank-- > 0;) {
    first_use[merges[rank].left] = first_use[merges[rank].right] = rank;
  }

  std::vector<bool> is_head(spellings.size());  // The two kinds of fragment.
  std::vector<bool> is_tail(spellings.size());
  for (TokenId id = 0; id < spellings.size(); ++id) {
    if (spellings[id].empty() || spellings[id].size() > 2 * kMaxCharBytes) continue;
    const std::optional<std::string> bytes = BytesOf(spellings[id]);
    if (!bytes || bytes->size() > kMaxCharBytes) continue;
    const auto [state, size] = ScanChar(*bytes);
    is_head[id] = state == ScannedChar::kUnfinished;
    is_tail[id] = std::ranges::all_of(*bytes, IsContinuationByte);
    if (state != ScannedChar::kWhole || size != bytes->size() || size == 1) continue;

    std::vector<TokenId> symbols;
    for (const uint8_t byte : *bytes) symbols.push_back(byte_tokens[byte]);
    if (std::ranges::count(symbols, kNoToken) > 0) continue;
    const std::optional<uint32_t> last_rank = LastRank(symbols, rules);
    if (!last_rank || *last_rank >= first_use[id]) continue;
    absl::string_view character = *bytes;
    places_[PopFirstChar(character)] = chars_.size();
    chars_.push_back({id, *last_rank});
  }

  for (uint32_t rank = merges.size(); rank-- > 0;) {
    const auto [left, right, merged] = merges[rank];
    if (!is_tail[left] && !is_head[right]) continue;
    if (const auto joint = JointOf(spellings[left], spellings[right])) theft_ranks_[*joint] = rank;
  }
}

}  // namespace lockstep
