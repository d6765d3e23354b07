#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/support/thread_world.h"
#include "worker/backend/cpu/cpu_backend.h"
#include "worker/backend/cpu/kv_memory.h"
#include "worker/base/file.h"
#include "worker/cluster/host_memory.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kMoreThanAnyHost = int64_t{1} << 44;
constexpr int64_t kPageBytes = 64 << 10;
constexpr int64_t kQuantizedPageBytes = 9 * 4352;  // No multiple of the system's pages.

std::unique_ptr<KvMemory> Reserve(int64_t ceiling_bytes, int64_t swap_bytes = 0,
                                  int64_t page_bytes = kPageBytes) {
  return KvMemory::Reserve(
             {.page_bytes = page_bytes,
              .ledger = {.kv_ceiling_bytes = ceiling_bytes, .swap_bytes = swap_bytes}})
      .value();
}

// As the kernel counts them, among the first `bytes`.
int64_t ResidentBytesOf(const KvMemory& memory, int64_t bytes) {
  std::vector<unsigned char> pages(bytes / getpagesize());
  EXPECT_EQ(mincore(memory.pages(), bytes, pages.data()), 0);
  return std::ranges::count(pages, 1) * getpagesize();
}

// What `ulimit -d` limits.
int64_t DataBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmData:";) continue;
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

JobPlan Plan(const std::string& model, const EngineOptions& options, int num_ranks) {
  return PlanJob(ReadModelConfig(Fixture(model)).value(), options,
                 std::vector<RankResources>(num_ranks, {int64_t{64} << 30, 2}))
      .value();
}

TEST(KvMemory, JustTheCommittedPartIsResidentAndKeepsItsContents) {
  ThreadPool pool(2);
  const auto memory = Reserve(64 * kMiB);
  ASSERT_OK(memory->Grow(kPageBytes, pool));
  memory->pages()[kPageBytes - 1] = std::byte{7};
  for (const int num_pages : {1, 33, 700, 33, 1024, 1}) {
    const int64_t bytes = num_pages * kPageBytes;
    if (bytes < memory->committed_bytes()) memory->Shrink(bytes);
    ASSERT_OK(memory->Grow(bytes, pool));
    EXPECT_EQ(memory->committed_bytes(), bytes);
    EXPECT_EQ(ResidentBytesOf(*memory, 64 * kMiB), bytes);
    EXPECT_EQ(memory->pages()[kPageBytes - 1], std::byte{7});
  }
}

TEST(KvMemory, TakesPagesThatEndWithinTheSystems) {
  ThreadPool pool(2);
  const auto memory = Reserve(5 * kQuantizedPageBytes, 0, kQuantizedPageBytes);
  ASSERT_OK(memory->Grow(5 * kQuantizedPageBytes, pool));
  std::fill_n(memory->pages() + 4 * kQuantizedPageBytes, kQuantizedPageBytes, std::byte{7});
  memory->Copy({{{PageCopy::Route::kWithinCache, 4, 0}}}, pool);
  memory->Shrink(kQuantizedPageBytes);
  EXPECT_EQ(ResidentBytesOf(*memory, 5 * kQuantizedPageBytes),
            RoundUp<int64_t>(kQuantizedPageBytes, getpagesize()));
  ASSERT_OK(memory->Grow(2 * kQuantizedPageBytes, pool));
  EXPECT_EQ(std::count(memory->pages(), memory->pages() + kQuantizedPageBytes, std::byte{7}),
            kQuantizedPageBytes);
}

TEST(KvMemory, PagesThatWereGivenBackAreOutOfReach) {
  ThreadPool pool(1);
  const auto memory = Reserve(2 * kPageBytes);
  ASSERT_OK(memory->Grow(2 * kPageBytes, pool));
  memory->Shrink(kPageBytes);
  const Pipe pipe;  // The kernel reports a fault that would kill us.
  EXPECT_EQ(write(pipe.write_end.get(), memory->pages() + kPageBytes - 1, 1), 1);
  EXPECT_EQ(write(pipe.write_end.get(), memory->pages() + kPageBytes, 1), -1);
}

TEST(KvMemory, GrowthThatFailsChangesNothing) {
  ThreadPool pool(1);
  const auto memory = Reserve(kMoreThanAnyHost);
  ASSERT_OK(memory->Grow(kMiB, pool));
  EXPECT_THAT(memory->Grow(kMoreThanAnyHost, pool),
              FailsWith(kResourceExhausted, "the host can spare"));

  rlimit before;
  ASSERT_EQ(getrlimit(RLIMIT_DATA, &before), 0);
  const rlimit halfway = {static_cast<rlim_t>(DataBytes() + 32 * kMiB), before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_DATA, &halfway), 0);
  const absl::Status refused = memory->Grow(64 * kMiB, pool);
  ASSERT_EQ(setrlimit(RLIMIT_DATA, &before), 0);
  EXPECT_THAT(refused, FailsWith(kResourceExhausted, "ulimit -d"));

  EXPECT_EQ(memory->committed_bytes(), kMiB);
  EXPECT_EQ(ResidentBytesOf(*memory, 64 * kMiB), kMiB);
  EXPECT_OK(memory->Grow(64 * kMiB, pool));
}

TEST(KvMemory, CopiesTakeEffectInOrder) {
  using enum PageCopy::Route;
  constexpr int kNumPages = 6;
  ThreadPool pool(3);
  const auto memory = Reserve(kNumPages * kPageBytes, 100 * kPageBytes);
  ASSERT_OK(memory->Grow(kNumPages * kPageBytes, pool));
  const auto page = [&](int id) {
    return std::span(memory->pages() + id * kPageBytes, kPageBytes);
  };

  std::mt19937 random(1);
  std::array<std::byte, kNumPages> cache = {};
  std::array<std::byte, kNumPages> swap = {};
  for (int round = 0; round < 20; ++round) {
    for (int id = 0; id < kNumPages; ++id) {
      std::ranges::fill(page(id), cache[id] = static_cast<std::byte>(random()));
    }
    std::vector<PageCopy> copies(8);
    for (auto& [route, from, to] : copies) {
      route = static_cast<PageCopy::Route>(random() % 3);
      from = static_cast<int>(random() % kNumPages);
      to = static_cast<int>((from + 1 + random() % (kNumPages - 1)) % kNumPages);
      (route == kToSwap ? swap : cache)[to] = (route == kFromSwap ? swap : cache)[from];
    }
    memory->Copy(copies, pool);
    for (int id = 0; id < kNumPages; ++id) {
      ASSERT_EQ(std::ranges::count(page(id), cache[id]), kPageBytes) << "round " << round;
    }
  }
  EXPECT_EQ(memory->resident_swap_bytes(), kNumPages * kPageBytes);
}

TEST(HostMemory, ACgroupSparesItsLimitLessWhatCannotBeReclaimedAndAMargin) {
  const auto mebibytes = [](int count) { return absl::StrCat(count * kMiB, "\n"); };
  const TempFolder v2;
  EXPECT_EQ(SpareCgroupBytes(v2.path()), std::nullopt);
  v2.Write("memory.max", "max\n");
  v2.Write("memory.current", mebibytes(500));
  v2.Write("memory.stat", "file " + mebibytes(300) + "shmem " + mebibytes(200) + "inactive_file " +
                              mebibytes(70) + "active_file " + mebibytes(30));
  EXPECT_EQ(SpareCgroupBytes(v2.path()), std::nullopt);
  v2.Write("memory.max", mebibytes(512));
  EXPECT_EQ(SpareCgroupBytes(v2.path()), (12 + 100 - 8) * kMiB);
  v2.Write("memory.max", mebibytes(300));
  EXPECT_EQ(SpareCgroupBytes(v2.path()), 0);

  const TempFolder v1;
  v1.Write("memory.limit_in_bytes", "9223372036854771712\n");
  v1.Write("memory.usage_in_bytes", mebibytes(500));
  v1.Write("memory.stat", "inactive_file " + mebibytes(1) + "total_inactive_file " + mebibytes(70));
  EXPECT_EQ(SpareCgroupBytes(v1.path()), std::nullopt);
  v1.Write("memory.limit_in_bytes", mebibytes(512));
  EXPECT_EQ(SpareCgroupBytes(v1.path()), (12 + 70 - 8) * kMiB);
}

TEST(CpuBackend, NoRankStartsIfTheirHostCannotSpareTheFloor) {
  JobPlan job = Plan("models/llama3", {}, 2);
  job.ranks[1].ledger.kv_floor_bytes = kMoreThanAnyHost;
  RunRanks(2, [&](World& world) {
    EXPECT_THAT(CreateCpuBackend(job, world), FailsWith(kOutOfRange, "does not fit"));
  });
}

TEST(Overhead, NeverFallsAsTheCeilingRises) {
  for (const char* model : {"models/gemma3", "configs/llama-3.2-1b"}) {
    JobPlan job = Plan(model, {.max_model_len = 100}, 2);
    for (const int rank : {0, 1}) {
      int64_t last = 0;
      for (int& pages = job.pool.ceiling_pages = 1; pages < 1 << 24; pages += 1 + pages / 8) {
        const int64_t bytes = OverheadBytes(job, rank);
        ASSERT_GE(bytes, std::exchange(last, bytes)) << pages << " pages";
      }
    }
  }
}

TEST(Overhead, CapsTakeWhatThePlanLeavesOfTheBudget) {
  EngineOptions options = {.max_num_seqs = 4};
  const JobPlan roomy = Plan("models/llama3", options, 1);
  EXPECT_EQ(roomy.caps.queued_bytes, 1024 * kMiB);
  EXPECT_EQ(roomy.caps.unsent_bytes, 1024 * kMiB);

  const auto caps_bytes = [&](int64_t spare_bytes) {
    options.memory_limit_bytes = roomy.ranks[0].ledger.peak_bytes() + spare_bytes;
    const RequestCaps caps = Plan("models/llama3", options, 1).caps;
    return caps.queued_bytes + caps.unsent_bytes;
  };
  EXPECT_THAT(caps_bytes(0), testing::AllOf(testing::Ge(16 * kMiB), testing::Le(24 * kMiB)));
  EXPECT_EQ(caps_bytes(100 * kMiB), caps_bytes(0) + (100 - 16) * kMiB);  // Less one upload.
}

}  // namespace
}  // namespace lockstep
