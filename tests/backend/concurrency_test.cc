#include <algorithm>
#include <atomic>
#include <thread>

#include "tests/support/status.h"
#include "tests/support/thread_world.h"
#include "worker/backend/cpu/exchange.h"
#include "worker/base/thread_pool.h"

namespace lockstep {
namespace {

TEST(ThreadPool, RunsEachTaskOnceAndNoThreadTwiceAtATime) {
  ThreadPool pool(4);
  std::array<std::atomic<int>, 4> busy = {};
  for (int round = 0; round < 3000; ++round) {
    // Now and then, long enough for the helpers to fall asleep.
    if (round % 1000 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::vector<int> runs(round % 9);
    pool.Run(static_cast<int>(runs.size()), [&](int task, int thread) {
      EXPECT_EQ(busy.at(thread)++, 0);
      ++runs[task];
      --busy[thread];
    });
    ASSERT_THAT(runs, testing::Each(1));
  }
}

TEST(Exchange, EveryRankSeesEveryRanksLatestOverBothTransports) {
  for (const auto create : {Exchange::Create, Exchange::CreateOverMessages}) {
    for (const int num_ranks : {1, 2, 5}) {
      RunRanks(num_ranks, [&](World& world) {
        const std::unique_ptr<Exchange> exchange = create(world, 400).value();
        const auto value = [](int round, int rank) { return round * 10 + rank; };
        int num_wrong = 0;
        std::fill_n(exchange->outbox<int>(), 100, value(0, world.rank()));
        for (int round = 0; round < 300; ++round) {
          const int count = 1 + round % 100;
          exchange->Share(count * int64_t{sizeof(int)});
          std::fill_n(exchange->outbox<int>(), 100, value(round + 1, world.rank()));
          for (int rank = 0; rank < num_ranks; ++rank) {
            const int* inbox = exchange->inbox<int>(rank);
            num_wrong += std::count(inbox, inbox + count, value(round, rank)) != count;
          }
        }
        EXPECT_EQ(num_wrong, 0);
      });
    }
  }
}

}  // namespace
}  // namespace lockstep
