#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <set>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/types.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/base/wait.h"

namespace lockstep::emulator {
namespace {

using cuda::DeviceArray;
using Floats = std::vector<float>;

ncclUniqueId NewId() {
  ncclUniqueId id;
  EXPECT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  return id;
}

// A non-blocking communicator and a stream.
struct Rank {
  Rank(const ncclUniqueId& id, int num_ranks, int rank) : index(rank) {
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    EXPECT_EQ(ncclCommInitRankConfig(&comm, num_ranks, id, rank, &config), ncclInProgress);
  }
  Rank(const Rank&) = delete;
  ~Rank() {
    Abort();
    cudaStreamDestroy(stream);
  }

  ncclResult_t State() const {
    ncclResult_t state;
    EXPECT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
    return state;
  }

  ncclResult_t Settle() const {
    WaitUntil([&] { return State() != ncclInProgress; });
    return State();
  }

  void Await(ncclResult_t result) const {
    EXPECT_EQ(result, ncclInProgress);
    EXPECT_EQ(Settle(), ncclSuccess);
  }

  ncclResult_t StartSum(void* data, size_t count, ncclDataType_t type = ncclFloat32) const {
    return ncclAllReduce(data, data, count, type, ncclSum, comm, stream);
  }
  void Sum(const DeviceArray<float>& values) const {
    Await(StartSum(values.data(), values.size()));
  }

  Floats GatherIndices(int num_ranks) const {
    const DeviceArray all(Floats(num_ranks, index));
    Await(ncclAllGather(all.data() + index, all.data(), 1, ncclFloat32, comm, stream));
    return all.Read();
  }

  cudaGraphExec_t CaptureSum(const DeviceArray<float>& values) const {
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    Sum(values);
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphInstantiateWithFlags(&exec, graph, 0);
    cudaGraphDestroy(graph);
    return exec;
  }

  // The emulator does all that it can when asked, so a few questions settle it.
  bool IsStuck() const {
    for (int i = 0; i < 20; ++i) {
      if (cudaStreamQuery(stream) != cudaErrorNotReady) return false;
    }
    return true;
  }

  void Abort() { EXPECT_EQ(ncclCommAbort(std::exchange(comm, nullptr)), ncclSuccess); }

  const int index;
  ncclComm_t comm;
  cudaStream_t stream;
};

void RunRanks(int num_ranks, const std::function<void(Rank&)>& body) {
  const ncclUniqueId id = NewId();
  std::vector<std::jthread> threads;
  for (int index = 0; index < num_ranks; ++index) {
    threads.emplace_back([&, index] {
      Rank rank(id, num_ranks, index);
      ASSERT_EQ(rank.Settle(), ncclSuccess);
      body(rank);
    });
  }
}

class Nccl : public testing::Test {
 protected:
  static void Plant(const char* fault) { setenv("LOCKSTEP_EMULATED_FAULT", fault, 1); }
  void TearDown() override { unsetenv("LOCKSTEP_EMULATED_FAULT"); }
};

TEST_F(Nccl, CollectivesGiveEveryRankTheResult) {
  RunRanks(3, [](Rank& rank) {
    const float r = static_cast<float>(rank.index);
    for (int round = 0; round < 20; ++round) {
      const float n = static_cast<float>(round);
      const DeviceArray sums(Floats{r, 10 * r, n, 1});
      const DeviceArray copies(Floats{r, n});
      rank.Sum(sums);
      rank.Await(
          ncclBroadcast(copies.data(), copies.data(), 8, ncclUint8, 2, rank.comm, rank.stream));
      EXPECT_EQ(rank.GatherIndices(3), (Floats{0, 1, 2}));
      EXPECT_EQ(sums.Read(), (Floats{3, 30, 3 * n, 3}));
      EXPECT_EQ(copies.Read(), (Floats{2, n}));
    }
  });
}

TEST_F(Nccl, BFloat16RoundsAtEachHopInAnOrderThatDependsOnTheCount) {
  std::vector<float> firsts[3];
  RunRanks(3, [&](Rank& rank) {
    for (const int count : {96, 192, 288, 384}) {
      const DeviceArray values(std::vector(count, FloatToBFloat16(rank.index == 0 ? 256 : 1)));
      rank.Await(rank.StartSum(values.data(), count, ncclBfloat16));
      firsts[rank.index].push_back(BFloat16ToFloat(values.Read()[0]));
    }
  });
  // In bf16, (256 + 1) + 1 is 256 and (1 + 1) + 256 is 258.
  EXPECT_EQ(std::set(firsts[0].begin(), firsts[0].end()), (std::set<float>{256, 258}));
  EXPECT_EQ(firsts[1], firsts[0]);
  EXPECT_EQ(firsts[2], firsts[0]);
}

TEST_F(Nccl, AGraphRunsItsCollectiveAtEachReplay) {
  RunRanks(2, [](Rank& rank) {
    const DeviceArray values(Floats{1});
    cudaGraphExec_t exec = rank.CaptureSum(values);
    for (int i = 0; i < 3; ++i) cudaGraphLaunch(exec, rank.stream);
    cudaGraphExecDestroy(exec);
    EXPECT_EQ(values.Read(), Floats{8});
  });
}

TEST_F(Nccl, ACollectiveJoinsItsStreamOnlyOnceItReportsSuccess) {
  RunRanks(2, [](Rank& rank) {
    const DeviceArray values(Floats{1});
    const ncclResult_t result = rank.StartSum(values.data(), 1);
    EXPECT_EQ(rank.State(), ncclInProgress);
    EXPECT_EQ(values.Read(), Floats{1});
    rank.Await(result);
    EXPECT_EQ(values.Read(), Floats{2});
  });
}

TEST_F(Nccl, InitWaitsForEveryRankAndAnIdServesOnce) {
  const ncclUniqueId id = NewId();
  const Rank first(id, 2, 0);
  for (int i = 0; i < 20; ++i) ASSERT_EQ(first.State(), ncclInProgress);
  const Rank second(id, 2, 1);
  EXPECT_EQ(first.Settle(), ncclSuccess);
  EXPECT_EQ(second.Settle(), ncclSuccess);
  EXPECT_EQ(Rank(id, 2, 1).Settle(), ncclSystemError);
}

TEST_F(Nccl, RefusesWhatTheRealLibraryRefuses) {
  ncclComm_t comm;
  ncclConfig_t blank = {};
  EXPECT_EQ(ncclCommInitRankConfig(&comm, 2, {}, 2, nullptr), ncclInvalidArgument);
  EXPECT_EQ(ncclCommInitRankConfig(&comm, 1, {}, 0, &blank), ncclInvalidArgument);
  RunRanks(1, [](Rank& rank) {
    const DeviceArray values(Floats{1});
    EXPECT_EQ(ncclBroadcast(values.data(), values.data(), 4, ncclUint8, 1, rank.comm, rank.stream),
              ncclInvalidArgument);
  });
}

TEST_F(Nccl, AKilledProcessLeavesItsPeerStuckUntilAbortAndLeaksNothing) {
  const auto count_files = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const DeviceArray values(Floats{1});
  const auto num_files = count_files();
  const ncclUniqueId id = NewId();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    std::thread([&] {  // For a GPU of its own.
      const Rank rank(id, 2, 1);
      const DeviceArray theirs(Floats{2});
      rank.Settle();
      rank.Sum(theirs);
      raise(theirs.Read() == Floats{3} ? SIGKILL : SIGABRT);
    })
        .join();
  }
  Rank rank(id, 2, 0);
  ASSERT_EQ(rank.Settle(), ncclSuccess);
  rank.Sum(values);
  EXPECT_EQ(values.Read(), Floats{3});
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_EQ(WTERMSIG(status), SIGKILL);

  rank.Sum(values);
  EXPECT_TRUE(rank.IsStuck());
  EXPECT_EQ(rank.State(), ncclSuccess);
  rank.Abort();
  EXPECT_FALSE(rank.IsStuck());
  EXPECT_EQ(count_files(), num_files);
}

// Runs `body` on each of `num_ranks`, with four floats on its device.
void ExpectFault(int num_ranks, const char* message,
                 const std::function<void(Rank&, const DeviceArray<float>&)>& body) {
  EXPECT_DEATH(RunRanks(num_ranks, [&](Rank& rank) { body(rank, DeviceArray(Floats(4))); }),
               message);
}

TEST_F(Nccl, RanksThatDisagreeAreAFault) {
  ExpectFault(
      2, "1 is ncclAllReduce of [12] float32 on rank . but ncclAllReduce of [12] float32",
      [](Rank& rank, auto& values) { rank.Await(rank.StartSum(values.data(), 1 + rank.index)); });
  ExpectFault(2, "2 bfloat16 on rank 1", [](Rank& rank, auto& values) {
    rank.Await(rank.StartSum(values.data(), 2, rank.index == 0 ? ncclFloat32 : ncclBfloat16));
  });
  ExpectFault(2, "ncclAllGather of 1 float32 on rank 0", [](Rank& rank, auto& values) {
    if (rank.index == 0) rank.GatherIndices(2);
    rank.Sum(values);
  });
}

TEST_F(Nccl, MisuseIsAFault) {
  const Rank unready(NewId(), 1, 0);
  EXPECT_DEATH(unready.StartSum(nullptr, 1), "before ncclCommGetAsyncError");
  ExpectFault(1, "before ncclCommGetAsyncError", [](Rank& rank, auto& values) {
    rank.StartSum(values.data(), 1);
    rank.StartSum(values.data(), 1);
  });
  ExpectFault(1, "not within device memory",
              [](Rank& rank, auto& values) { rank.StartSum(values.data(), 5); });
  ExpectFault(2, "overlap without being in place", [](Rank& rank, auto& values) {
    ncclAllGather(values.data(), values.data(), 2, ncclFloat32, rank.comm, rank.stream);
  });
  ExpectFault(1, "a capture began or ended", [](Rank& rank, auto& values) {
    rank.StartSum(values.data(), 1);
    cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal);
    rank.Settle();
  });
  ExpectFault(1, "a graph holds a collective",
              [](Rank& rank, auto& values) { rank.CaptureSum(values); });
  ExpectFault(1, "does not exist", [](Rank& rank, auto& /*values*/) {
    ncclCommAbort(rank.comm);
    rank.State();
  });
}

TEST_F(Nccl, PlantedInitNeverFinishes) {
  Plant("nccl_init");
  const Rank rank(NewId(), 1, 0);
  for (int i = 0; i < 20; ++i) ASSERT_EQ(rank.State(), ncclInProgress);
}

TEST_F(Nccl, PlantedFreezeStopsTheFirstCollective) {
  Plant("nccl_freeze");
  RunRanks(1, [](Rank& rank) {
    const DeviceArray values(Floats{1});
    rank.Sum(values);
    EXPECT_TRUE(rank.IsStuck());
    EXPECT_EQ(rank.State(), ncclSuccess);
    rank.Abort();
  });
}

TEST_F(Nccl, PlantedScramblePermutesAGather) {
  Plant("nccl_scramble");
  RunRanks(3, [](Rank& rank) { EXPECT_EQ(rank.GatherIndices(3), (Floats{1, 2, 0})); });
}

TEST_F(Nccl, PlantedErrorReachesOnlyRankOne) {
  Plant("nccl_error:2");
  RunRanks(2, [](Rank& rank) {
    const DeviceArray values(Floats{1});
    rank.Sum(values);
    EXPECT_EQ(values.Read(), Floats{2});
    rank.Sum(values);
    EXPECT_TRUE(rank.IsStuck());
    EXPECT_EQ(rank.State(), rank.index == 1 ? ncclRemoteError : ncclSuccess);
    if (rank.index == 1) {
      EXPECT_EQ(rank.StartSum(values.data(), 1), ncclRemoteError);
    }
    rank.Abort();
  });
}

}  // namespace
}  // namespace lockstep::emulator
