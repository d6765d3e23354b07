#include "worker/plan/shard.h"

#include <algorithm>
#include <array>
#include <random>

#include <absl/strings/str_join.h>

#include "tests/plan/support.h"
#include "worker/plan/split.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;

using testing::ElementsAre;

constexpr std::pair<int, int> kHeadCounts[] = {{9, 3}, {32, 8}, {4, 1}, {14, 2}, {40, 40}};

ModelConfig WithHeads(int heads, int kv_heads) {
  return {.vocab_size = 32016,
          .hidden_size = 64,
          .ffn_size = 100,
          .num_heads = heads,
          .num_kv_heads = kv_heads};
}

void ExpectCover(const ModelConfig& config, const std::vector<Shard>& shards) {
  for (const auto& [part, extent] : {std::pair(&Shard::heads, config.num_heads),
                                     {&Shard::ffn, config.ffn_size},
                                     {&Shard::vocab, config.vocab_size},
                                     {&Shard::hidden, config.hidden_size}}) {
    int covered = 0;
    for (const Shard& shard : shards) {
      EXPECT_EQ((shard.*part).begin, covered);
      EXPECT_GT((shard.*part).size(), 0);
      covered = (shard.*part).end;
    }
    EXPECT_EQ(covered, extent);
  }
  for (const Shard& shard : shards) {
    for (int head = 0; head < shard.heads.size(); ++head) {
      const int kv_head = (shard.heads.begin + head) / (config.num_heads / config.num_kv_heads);
      EXPECT_TRUE(shard.kv_heads.contains(kv_head));
      EXPECT_TRUE(shard.HeadsOf(config, kv_head - shard.kv_heads.begin).contains(head));
    }
  }
}

TEST(Shards, CoverTheModelAtEveryNumberOfRanks) {
  for (const auto& [heads, kv_heads] : kHeadCounts) {
    const ModelConfig config = WithHeads(heads, kv_heads);
    for (int num_ranks = 1; num_ranks <= heads; ++num_ranks) {
      ExpectCover(config, CutModel(config, num_ranks).value());
    }
    EXPECT_THAT(CutModel(config, heads + 1),
                FailsWith(kInvalidArgument, absl::StrCat("-np ", heads)));
  }
}

TEST(Shards, OfEqualSharesAreEvenParts) {
  for (int num_ranks = 1; num_ranks <= 64; ++num_ranks) {
    for (const int count : {num_ranks, 64, 96, 49 * num_ranks, 4008}) {
      const std::vector<int> counts = ApportionToAll(count, std::vector(num_ranks, 0.1));
      for (int rank = 0; rank < num_ranks; ++rank) {
        ASSERT_EQ(counts[rank], EvenPart(count, num_ranks, rank).size());
      }
    }
  }
}

TEST(Shards, FollowASplit) {
  const Shard first = CutModel(Config("llama-3.1-8b"), 2, {{0.75, 0.25}}).value()[0];
  EXPECT_THAT((std::array{first.heads.end, first.kv_heads.end, first.ffn.end, first.vocab.end,
                          first.hidden.end}),
              ElementsAre(24, 6, 14336 / 4 * 3, 128256 / 4 * 3, 4096 / 4 * 3));
}

TEST(Shards, ASplitWorksOrIsRefusedWithOneThatDoes) {
  constexpr std::array kShares = {0.0, 1e-300, 0.01, 1.0 / 3, 1.0, 1.0, 1.5, 2.0,
                                  2.0, 2.5,    3.0,  3.0,     4.0, 5.0, 7.0, 1e15};
  std::mt19937 random(1);
  int num_refused = 0;
  for (int round = 0; round < 2000; ++round) {
    const auto [heads, kv_heads] = kHeadCounts[round % std::size(kHeadCounts)];
    const ModelConfig config = WithHeads(heads, kv_heads);
    std::vector<double> split(1 + random() % 6);
    for (double& share : split) share = kShares[random() % kShares.size()];
    int num_ranks = round % 4 == 0 ? 1 + random() % 6 : split.size();
    auto shards = CutModel(config, num_ranks, split);
    if (std::ssize(split) != num_ranks ||
        std::ranges::min(split) < 1e-9 * std::ranges::max(split)) {
      ASSERT_THAT(shards, FailsWith(kInvalidArgument, "--tensor-split"));
    }
    if (!shards.ok()) {
      const absl::string_view message = shards.status().message();
      split = ParseSplit(message.substr(message.rfind(' ') + 1));
      shards = CutModel(config, std::min(num_ranks, heads), split);
      ++num_refused;
    }
    ASSERT_OK(shards) << absl::StrJoin(split, ",");
    ExpectCover(config, *shards);
  }
  EXPECT_THAT(num_refused, testing::AllOf(testing::Gt(500), testing::Lt(1500)));
}

TEST(Shards, KeepGroupsWholeWhereThatSavesKv) {
  const std::vector<Shard> shards = CutModel(Config("llama-3.1-8b"), 3).value();
  for (const Shard& shard : shards) EXPECT_LE(shard.kv_heads.size(), 3);
}

}  // namespace
}  // namespace lockstep
