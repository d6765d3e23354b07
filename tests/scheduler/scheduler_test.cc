#include "worker/scheduler/scheduler.h"

#include <deque>
#include <map>
#include <random>

#include <glog/logging.h>
#include <gmock/gmock.h>

namespace lockstep {
namespace {

using enum LayerKind;

constexpr int kVocabSize = 50;

// A model whose next token depends on the whole history.
uint64_t Extend(uint64_t state, TokenId token) { return (state + token + 1) * 0x9e3779b97f4a7c15; }
TokenId NextToken(uint64_t state) { return static_cast<TokenId>((state >> 32) % kVocabSize); }

// Executes plans as a back end would. Its KV is each position's state, so it notices a page that
// was freed too early or given to two sequences.
class FakeRank {
 public:
  FakeRank(const StepLimits& limits, KvLayout layout, int num_pages)
      : layout_(std::move(layout)),
        table_(layout_.TableSize()),
        pages_(num_pages),
        tokens_(limits.max_num_seqs, std::vector<TokenId>(limits.max_model_len)),
        states_(limits.max_num_seqs, std::vector<uint64_t>(limits.max_model_len)) {}

  std::vector<ReadoutResult> Run(const StepPlan& plan) {
    for (const auto& [index, page] : plan.pages) table_.at(index) = page;
    std::vector<std::pair<int, int>> places;
    for (const auto& [slot, positions] : plan.chunks) {
      for (int position = positions.begin; position < positions.end; ++position) {
        const TokenId input = plan.tokens.at(places.size());
        if (input != kSampled) tokens_[slot].at(position) = input;
        const uint64_t before = position > 0 ? states_[slot][position - 1] : 0;
        states_[slot][position] = Extend(before, tokens_[slot][position]);
        for (const auto& group : layout_.groups())
          Cached(slot, group, position) = Key(slot, group, position);
        places.emplace_back(slot, position);
      }
    }
    for (const Chunk& chunk : plan.chunks) CheckVisibleKeys(chunk);

    std::vector<ReadoutResult> results;
    for (const Readout& readout : plan.readouts) {
      const auto [slot, position] = places.at(readout.row);
      TokenId token = readout.target;
      if (token == kSampled)
        token = tokens_[slot].at(position + 1) = NextToken(states_[slot][position]);
      results.push_back({.finite = true, .chosen = {token, static_cast<float>(position)}});
    }
    return results;
  }

 private:
  uint64_t& Cached(int slot, const KvLayout::Group& group, int position) {
    const int64_t page = table_[layout_.TableIndex(slot, group, position / kBlockTokens)];
    return pages_.at(page)[position % kBlockTokens];
  }
  uint64_t Key(int slot, const KvLayout::Group& group, int position) const {
    return states_[slot][position] + group.first_entry;
  }

  void CheckVisibleKeys(const Chunk& chunk) {
    for (const auto& group : layout_.groups()) {
      const int first = std::max(chunk.positions.begin + 1 - group.window, 0);
      for (int key = first; key < chunk.positions.end; ++key) {
        if (Cached(chunk.slot, group, key) != Key(chunk.slot, group, key)) FAIL() << "lost KV";
      }
    }
  }

  KvLayout layout_;
  std::vector<int64_t> table_;
  std::vector<std::array<uint64_t, kBlockTokens>> pages_;
  std::vector<std::vector<TokenId>> tokens_;
  std::vector<std::vector<uint64_t>> states_;
};

// What a request's client should hear: (token, the position that predicted it) for each.
std::vector<std::pair<TokenId, float>> Expected(const Request& request, int max_model_len) {
  std::vector<std::pair<TokenId, float>> heard;
  uint64_t state = 0;
  int length = 0;
  for (const TokenId token : request.prompt) {
    if (length > 0 && request.num_prompt_top_logprobs) heard.emplace_back(token, length - 1);
    state = Extend(state, token);
    ++length;
  }
  const int end = request.max_tokens ? length + *request.max_tokens : max_model_len;
  for (; length < end; ++length) {
    const TokenId token = heard.emplace_back(NextToken(state), length - 1).first;
    if (std::ranges::count(request.stop_token_ids, token) > 0) break;
    state = Extend(state, token);
  }
  return heard;
}

// Draws a model, limits, a pipeline depth, arrivals and cancellations from the seed. Returns the
// number of preemptions.
int64_t Simulate(int seed) {
  std::mt19937 random(seed);
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const StepLimits limits = {draw(8, 160), draw(1, 6), draw(1, 70)};
  const std::vector<LayerKind> models[] = {{kFull}, {kSliding}, {kSliding, kSliding, kFull}};
  const KvLayout layout(models[draw(0, 2)], draw(1, 70), limits);
  const int num_pages = layout.PagesFor(limits.max_model_len) + draw(0, 6);
  const size_t depth = draw(1, 3);
  Scheduler scheduler(limits, layout, {num_pages, num_pages}, false);
  FakeRank rank(limits, layout, num_pages);

  std::map<RequestId, std::deque<std::pair<TokenId, float>>> awaited;
  std::deque<std::vector<ReadoutResult>> in_flight;
  StepPlan plan;
  for (RequestId next_id = 0; next_id < 12 || !awaited.empty() || !in_flight.empty();) {
    while (next_id < 12 && (awaited.empty() || draw(0, 3) == 0)) {
      Request request = {.prompt = std::vector<TokenId>(draw(1, limits.max_model_len - 1))};
      for (TokenId& token : request.prompt) token = draw(0, kVocabSize - 1);
      const int room = limits.max_model_len - static_cast<int>(request.prompt.size());
      if (draw(0, 3) > 0) request.max_tokens = draw(0, 5) == 0 ? 0 : draw(1, room);
      if (draw(0, 2) == 0) request.stop_token_ids = {7, 3};
      if (draw(0, 2) == 0) request.num_prompt_top_logprobs = 0;
      const auto expected = Expected(request, limits.max_model_len);
      awaited[next_id].assign(expected.begin(), expected.end());
      scheduler.Add(next_id++, request);
    }
    if (draw(0, 40) == 0) {
      const RequestId id = draw(0, 11);
      EXPECT_EQ(scheduler.Remove(id), awaited.erase(id) == 1);
    }

    std::vector<RequestUpdate> updates;
    if (scheduler.Plan(plan, updates)) {
      EXPECT_LE(plan.num_rows(), limits.max_num_tokens);
      EXPECT_LE(plan.chunks.size(), limits.max_num_seqs);
      in_flight.push_back(rank.Run(plan));
      if (in_flight.size() < depth) continue;
    }
    if (in_flight.empty()) {
      CHECK(awaited.empty()) << "stuck with seed " << seed;
      continue;
    }
    scheduler.Commit(in_flight.front(), updates);
    in_flight.pop_front();
    for (const RequestUpdate& update : updates) {
      auto& rest = awaited.at(update.id);
      for (const auto* tokens : {&update.prompt, &update.output}) {
        for (const ScoredToken& scored : *tokens) {
          CHECK(!rest.empty() && rest.front() == std::pair(scored.token, scored.logprob))
              << "seed " << seed;
          rest.pop_front();
        }
      }
      if (!update.finish) continue;
      EXPECT_TRUE(rest.empty());
      awaited.erase(update.id);
    }
  }
  EXPECT_EQ(scheduler.load().num_kv_pages_used, 0);
  return scheduler.load().num_preemptions;
}

TEST(Scheduler, EveryRequestGetsItsOwnAnswerWhateverHappens) {
  int64_t num_preemptions = 0;
  for (int seed = 0; seed < 800 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    num_preemptions += Simulate(seed);
  }
  EXPECT_GT(num_preemptions, 100);
}

class Steps : public testing::Test {
 protected:
  static constexpr StepLimits kLimits = {
      .max_model_len = 4096, .max_num_seqs = 4, .max_num_tokens = 64};

  // The sizes of the next step's chunks.
  std::vector<int> Step(Scheduler& scheduler) {
    std::vector<RequestUpdate> updates;
    if (!scheduler.Plan(plan_, updates)) return {};
    scheduler.Commit(std::vector<ReadoutResult>(plan_.readouts.size(), {.finite = true}), updates);
    std::vector<int> sizes;
    for (const Chunk& chunk : plan_.chunks) sizes.push_back(chunk.positions.size());
    return sizes;
  }

  StepPlan plan_;
};

TEST_F(Steps, RunningSequencesDecodeWhileALongPromptPrefills) {
  Scheduler scheduler(kLimits, KvLayout({kFull}, 0, kLimits), {1000, 1000}, false);
  scheduler.Add(1, {.prompt = {1, 2}});
  EXPECT_THAT(Step(scheduler), testing::ElementsAre(2));
  scheduler.Add(2, {.prompt = std::vector<TokenId>(130)});
  scheduler.Add(3, {.prompt = {1, 2, 3}});
  EXPECT_THAT(Step(scheduler), testing::ElementsAre(1, 63));
  EXPECT_THAT(Step(scheduler), testing::ElementsAre(1, 63));
  EXPECT_THAT(Step(scheduler), testing::ElementsAre(1, 4, 3));
  EXPECT_THAT(Step(scheduler), testing::ElementsAre(1, 1, 1));
}

TEST_F(Steps, SlidingLayersKeepOnlyTheirWindow) {
  Scheduler scheduler(kLimits, KvLayout({kSliding, kFull}, 64, kLimits), {1000, 1000}, false);
  scheduler.Add(1, {.prompt = std::vector<TokenId>(3200)});
  for (int step = 0; step < 51; ++step) Step(scheduler);
  // Position 3200 is in block 100, and its window starts in block 98.
  EXPECT_EQ(scheduler.load().num_kv_pages_used, 101 + 3);
}

}  // namespace
}  // namespace lockstep
