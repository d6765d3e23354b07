// What a user would notice, one example at a time. simulation_test.cc covers the combinations.

#include "worker/scheduler/scheduler.h"

#include <deque>
#include <map>
#include <numeric>
#include <set>

#include <gmock/gmock.h>

#include "worker/scheduler/kv_sizer.h"

namespace lockstep {
namespace {

using enum LayerKind;
using testing::ElementsAre;

constexpr absl::Duration kStepTime = absl::Milliseconds(10);

// Texts of different names have nothing in common, and one of the same name starts like a longer.
std::vector<TokenId> Text(char name, int length) {
  std::vector<TokenId> tokens(length);
  std::iota(tokens.begin(), tokens.end(), name << 16);
  return tokens;
}

std::vector<TokenId> operator+(std::vector<TokenId> left, const std::vector<TokenId>& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

// A scheduler whose model always says 0, and whose memory comes within a step.
class Server {
 public:
  struct Options {
    std::vector<LayerKind> layers = {kFull};
    int window = 0;
    int max_model_len = 4096;
    KvPool pool = {1000, 1000};
    bool caches_prefixes = true;
    int pipeline_depth = 1;
    absl::Duration idle_time = absl::Seconds(10);
  };

  explicit Server(const Options& options)
      : pipeline_depth_(options.pipeline_depth),
        limits_{.max_model_len = options.max_model_len, .max_num_seqs = 4, .max_num_tokens = 64},
        scheduler_(limits_, {options.layers, options.window, limits_}, options.pool,
                   options.caches_prefixes),
        sizer_(options.pool, options.idle_time) {}

  RequestId Add(std::vector<TokenId> prompt, int max_tokens = 1) {
    scheduler_.Add(next_id_, {.prompt = std::move(prompt), .max_tokens = max_tokens});
    return next_id_++;
  }

  // Returns the sizes of the chunks that it launches.
  std::vector<int> Step() {
    now_ += kStepTime;
    if (sizer_.has_open_order()) sizer_.Report({std::min(order_, spare_pages_), true}, now_);
    order_ = sizer_.Update(scheduler_, now_).value_or(order_);
    peak_pages_ = std::max(peak_pages_, sizer_.num_committed_pages());

    std::vector<RequestUpdate> updates;
    const bool planned = scheduler_.Plan(plan_, updates);
    if (planned) results_.emplace_back(plan_.readouts.size(), ReadoutResult{.finite = true});
    if (std::ssize(results_) >= (planned ? pipeline_depth_ : 1)) {
      scheduler_.Commit(results_.front(), updates);
      results_.pop_front();
    }
    for (const RequestUpdate& update : updates) last_updates_[update.id] = update;
    std::vector<int> sizes;
    for (const Chunk& chunk : plan_.chunks) sizes.push_back(chunk.positions.size());
    return sizes;
  }

  void Run(absl::Duration time) {
    for (const absl::Time end = now_ + time; now_ < end;) Step();
  }

  const RequestUpdate& Finish(RequestId id) {
    while (!last_updates_[id].finish) Step();
    return last_updates_[id];
  }

  int CachedTokensOf(std::vector<TokenId> prompt) {
    return Finish(Add(std::move(prompt))).num_cached_tokens;
  }

  // Growth fails beyond this.
  void SpareOnly(int num_pages) { spare_pages_ = num_pages; }

  EngineLoad load() const { return scheduler_.load(); }
  int peak_pages() const { return peak_pages_; }

 private:
  const int pipeline_depth_;
  const StepLimits limits_;
  Scheduler scheduler_;
  KvSizer sizer_;
  absl::Time now_;
  int order_ = 0;
  int spare_pages_ = 1 << 30;
  int peak_pages_ = 0;
  RequestId next_id_ = 0;
  StepPlan plan_;
  std::deque<std::vector<ReadoutResult>> results_;
  std::map<RequestId, RequestUpdate> last_updates_;
};

TEST(Batching, StreamsDecodeWhileALongPromptPrefills) {
  Server server({});
  server.Add(Text('a', 2), 100);
  EXPECT_THAT(server.Step(), ElementsAre(2));
  server.Add(Text('b', 130), 100);
  server.Add(Text('c', 3), 100);
  EXPECT_THAT(server.Step(), ElementsAre(1, 63));
  EXPECT_THAT(server.Step(), ElementsAre(1, 63));
  EXPECT_THAT(server.Step(), ElementsAre(1, 4, 3));
  EXPECT_THAT(server.Step(), ElementsAre(1, 1, 1));
}

TEST(Batching, SlidingLayersKeepOnlyTheirWindow) {
  Server server({.layers = {kSliding, kFull}, .window = 64});
  server.Add(Text('a', 3200), 100);
  server.Run(51 * kStepTime);
  // Position 3200 is in block 100, and its window starts in block 98.
  EXPECT_EQ(server.load().num_kv_pages_used, 101 + 3);
}

TEST(PrefixCache, HitsEveryWholeBlockOfASharedPrefix) {
  Server server({});
  EXPECT_EQ(server.CachedTokensOf(Text('a', 2000) + Text('b', 50)), 0);
  EXPECT_EQ(server.CachedTokensOf(Text('a', 2000) + Text('c', 50)), 62 * 32);
  EXPECT_EQ(server.load().num_prefilled_tokens, 2050 + 66);
}

TEST(PrefixCache, LeavesTheLastTokenToCompute) {
  Server server({});
  server.CachedTokensOf(Text('a', 96));
  EXPECT_EQ(server.CachedTokensOf(Text('a', 96)), 64);
  EXPECT_EQ(server.CachedTokensOf(Text('a', 97)), 96);
}

TEST(PrefixCache, HitsAnEarlierAnswer) {
  Server server({});
  server.Finish(server.Add(Text('a', 10), 90));
  EXPECT_EQ(server.CachedTokensOf(Text('a', 10) + std::vector<TokenId>(90) + Text('b', 40)), 96);
}

TEST(PrefixCache, EvictsTheLongestUnusedPrefixFromItsEnd) {
  Server server({.max_model_len = 256, .pool = {10, 10}});
  server.CachedTokensOf(Text('a', 129));  // Each leaves four blocks.
  server.CachedTokensOf(Text('b', 129));
  server.CachedTokensOf(Text('a', 129));
  server.CachedTokensOf(Text('c', 128));  // Two pages are free, so two blocks must go.
  EXPECT_EQ(server.CachedTokensOf(Text('b', 97)), 64);
  server.CachedTokensOf(Text('d', 1));
  EXPECT_EQ(server.CachedTokensOf(Text('c', 129)), 128);
}

TEST(PrefixCache, ASlidingModelNeedsTheLastWindowOfAHit) {
  for (const auto& [num_pages, expected] : {std::pair(40, 160), std::pair(26, 0)}) {
    Server server({.layers = {kSliding, kFull},
                   .window = 64,
                   .max_model_len = 660,
                   .pool = {num_pages, num_pages}});
    // Its 20 blocks of full attention all stay. The sliding ones get what room is left.
    server.CachedTokensOf(Text('a', 640));
    EXPECT_EQ(server.CachedTokensOf(Text('a', 639)), 608);
    EXPECT_EQ(server.CachedTokensOf(Text('a', 170)), expected);
  }
}

// The window has moved past those blocks before the step that filled them is committed.
TEST(PrefixCache, ASlidingModelHitsMidPromptAtDepthTwo) {
  Server server({.layers = {kSliding, kFull}, .window = 16, .pipeline_depth = 2});
  server.CachedTokensOf(Text('a', 1000));
  EXPECT_EQ(server.CachedTokensOf(Text('a', 300) + Text('b', 10)), 288);
}

TEST(Resizing, AHotPrefixSurvivesAShrink) {
  Server server({.pool = {.floor_pages = 16, .ceiling_pages = 200}});
  server.Add(Text('a', 3000), 50);
  server.Finish(server.Add(Text('b', 321)));  // Beside the first, so in pages beyond the floor.
  for (int second = 0; second < 12; ++second) {
    server.Run(absl::Seconds(1));
    EXPECT_EQ(server.CachedTokensOf(Text('b', 321)), 320);
  }
  EXPECT_GT(server.peak_pages(), 100);
  EXPECT_EQ(server.load().num_kv_pages_committed, 16);
}

TEST(Resizing, AFallingLoadIsFollowedInFewShrinks) {
  Server server({.pool = {.floor_pages = 1, .ceiling_pages = 512}});
  for (int length = 640; length > 0; length -= 32) server.CachedTokensOf(Text('a', length));
  std::set<int> sizes;
  for (int step = 0; step < 1200; ++step) {
    server.Step();
    sizes.insert(server.load().num_kv_pages_committed);
  }
  EXPECT_THAT(sizes, testing::AllOf(testing::Contains(1), testing::SizeIs(testing::Le(3))));
}

TEST(Resizing, CachedPrefixesCauseNoGrowth) {
  Server server({.pool = {.floor_pages = 16, .ceiling_pages = 200}});
  for (char name = 'a'; name <= 'z'; ++name) server.CachedTokensOf(Text(name, 400));
  EXPECT_EQ(server.peak_pages(), 16);
}

TEST(Resizing, QuestionsOnOneDocumentNeedRoomForItOnce) {
  Server server({.pool = {.floor_pages = 128, .ceiling_pages = 512}});
  RequestId last = 0;
  for (const char name : {'b', 'c', 'd'}) last = server.Add(Text('a', 3200) + Text(name, 20), 40);
  EXPECT_EQ(server.Finish(last).num_cached_tokens, 3200);
  EXPECT_EQ(server.peak_pages(), 128);
}

TEST(Resizing, APromptWaitsUntouchedWhileGrowthKeepsFailing) {
  Server server({.pool = {.floor_pages = 64, .ceiling_pages = 512}, .caches_prefixes = false});
  server.SpareOnly(64);
  const RequestId stream = server.Add(Text('a', 10), 1000);
  const RequestId prompt = server.Add(Text('b', 2040));
  server.Finish(stream);
  EXPECT_LE(server.load().num_preemptions, 1);  // Before the first failure was known.
  EXPECT_EQ(server.Finish(prompt).finish, FinishReason::kLength);
}

TEST(Resizing, OnlyARequestThatCannotGoOnAloneIsEnded) {
  Server server({.pool = {.floor_pages = 4, .ceiling_pages = 128}, .idle_time = {}});
  server.SpareOnly(20);
  const absl::Status error = server.Finish(server.Add(Text('a', 1000))).error;
  EXPECT_TRUE(absl::IsResourceExhausted(error)) << error;
  server.Run(5 * kStepTime);
  EXPECT_EQ(server.load().num_kv_pages_committed, 4);
  EXPECT_EQ(server.Finish(server.Add(Text('b', 600))).finish, FinishReason::kLength);
}

// Two requests grow to five pages each, and there are eight: the younger stops at 128 tokens.
EngineLoad LoadAfterAPreemption(int swap_pages) {
  Server server({.max_model_len = 256,
                 .pool = {.floor_pages = 8, .ceiling_pages = 8, .swap_pages = swap_pages},
                 .caches_prefixes = false});
  server.Add(Text('a', 30), 120);
  EXPECT_EQ(server.Finish(server.Add(Text('b', 30), 120)).finish, FinishReason::kLength);
  EXPECT_EQ(server.load().num_preemptions, 1);
  EXPECT_EQ(server.load().num_swap_pages_used, 0);
  return server.load();
}

TEST(Preemption, SwapsIfThereIsRoom) {
  const EngineLoad load = LoadAfterAPreemption(/*swap_pages=*/4);
  EXPECT_EQ(load.num_swaps, 1);
  EXPECT_EQ(load.num_prefilled_tokens, 30 + 30);
}

TEST(Preemption, RecomputesIfSwapIsTooFull) {
  const EngineLoad load = LoadAfterAPreemption(/*swap_pages=*/3);
  EXPECT_EQ(load.num_swaps, 0);
  EXPECT_EQ(load.num_prefilled_tokens, 30 + 30 + 128);
}

TEST(Preemption, IsNotNeededForPagesThatALastStepHolds) {
  Server server({.max_model_len = 256, .pool = {8, 8}, .pipeline_depth = 2});
  server.Add(Text('a', 30), 99);  // Its last step fills its fourth page, as the other's does.
  server.Finish(server.Add(Text('b', 30), 120));
  EXPECT_EQ(server.load().num_preemptions, 0);
}

}  // namespace
}  // namespace lockstep
