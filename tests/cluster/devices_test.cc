#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <map>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/synchronization/notification.h>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/backend/seating.h"
#include "worker/cluster/host_topology.h"
#include "worker/cluster/task_environment.h"

namespace lockstep {
namespace {

using absl::StrCat;
using testing::ElementsAre;
using testing::HasSubstr;

// Two sockets of twelve cores, numbered as Linux does: CPUs n and n + 24 are one core. Node 2 is
// memory alone.
class TwoSockets : public testing::Test {
 protected:
  TwoSockets() {
    Write("devices/system/cpu/online", "0-47");
    for (int cpu = 0; cpu < 48; ++cpu) {
      Write(StrCat("devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
            StrCat(cpu % 24, ",", cpu % 24 + 24));
    }
    Write("devices/system/node/online", "0-2");
    Write("devices/system/node/node0/cpulist", "0-11,24-35");
    Write("devices/system/node/node1/cpulist", "12-23,36-47");
    Write("devices/system/node/node2/cpulist", "");
    topology_ = Topology::Read(sysfs_.path());
  }

  void Write(const std::filesystem::path& name, absl::string_view line) {
    create_directories(sysfs_.path() / name.parent_path());
    sysfs_.Write(name, StrCat(line, "\n"));
  }

  std::vector<int> Shares(const std::vector<std::string>& lists) {
    std::vector<CpuSet> masks;
    for (const std::string& list : lists) masks.push_back(ParseCpus(list));
    return ShareCores(topology_, masks);
  }

  std::vector<std::string> Spread(int num_ranks, const std::string& mask) {
    return Describe(SpreadOverNodes(topology_, std::vector(num_ranks, Affinity{ParseCpus(mask)})));
  }

  std::vector<std::string> NearGpus(const std::vector<std::optional<int>>& nodes,
                                    const std::string& mask) {
    std::vector<Affinity> ranks;
    for (const std::optional<int> node : nodes) ranks.push_back({ParseCpus(mask), node});
    return Describe(PlaceNearGpus(topology_, ranks));
  }

  static std::vector<std::string> Describe(const std::vector<Affinity>& ranks) {
    std::vector<std::string> lines;
    for (const auto& [cpus, node] : ranks) {
      lines.push_back(FormatCpus(cpus) + (node ? StrCat(" on ", *node) : ""));
    }
    return lines;
  }

  TempFolder sysfs_;
  Topology topology_;
};

TEST_F(TwoSockets, SysfsNamesAGpusNode) {
  Write("bus/pci/devices/0000:af:00.0/numa_node", "1");
  Write("bus/pci/devices/0000:3b:00.0/numa_node", "-1");
  EXPECT_EQ(NodeOfPciDevice("0000:af:00.0", sysfs_.path()), 1);
  EXPECT_EQ(NodeOfPciDevice("0000:3b:00.0", sysfs_.path()), std::nullopt);
  EXPECT_EQ(NodeOfPciDevice("0000:00:00.0", sysfs_.path()), std::nullopt);
}

TEST_F(TwoSockets, ThreadsFollowTheMasks) {
  EXPECT_THAT(Shares({"0-47"}), ElementsAre(24));
  EXPECT_THAT(Shares({"0-1", "2-9"}), ElementsAre(2, 8));
  EXPECT_THAT(Shares({"0-6", "0-6"}), ElementsAre(3, 3));
  EXPECT_THAT(Shares({"0-3", "24-27"}), ElementsAre(2, 2));  // The same four cores.
  EXPECT_THAT(Shares({"0-7", "4-11"}), ElementsAre(6, 6));
  EXPECT_THAT(Shares({"0-11", "0-1"}), ElementsAre(10, 2));
  EXPECT_THAT(Shares({"0-11", "0-23", "12-23"}), ElementsAre(8, 8, 8));
  EXPECT_THAT(Shares({"0", "0"}), ElementsAre(0, 0));
}

// By Hall's theorem, each rank then has cores of its own for all its threads.
TEST_F(TwoSockets, NoGroupOfRanksGetsMoreThreadsThanItHasCores) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<CpuSet> masks(4);
    for (CpuSet& mask : masks) mask = random() & 0xffff;
    const std::vector<int> shares = ShareCores(topology_, masks);
    for (int group = 1; group < 16; ++group) {
      CpuSet cores;
      size_t num_threads = 0;
      for (int rank = 0; rank < 4; ++rank) {
        if ((group >> rank & 1) == 0) continue;
        cores |= masks[rank];
        num_threads += shares[rank];
      }
      ASSERT_LE(num_threads, cores.count()) << "trial " << trial;
      if (group == 15) {
        ASSERT_EQ(num_threads, cores.count()) << "a core is idle in trial " << trial;
      }
    }
  }
}

TEST_F(TwoSockets, CpuRanksSpreadOverTheNodes) {
  const std::string first = "0-11,24-35 on 0";
  const std::string second = "12-23,36-47 on 1";
  EXPECT_THAT(Spread(1, "0-47"), ElementsAre("0-47"));
  EXPECT_THAT(Spread(2, "0-47"), ElementsAre(first, second));
  EXPECT_THAT(Spread(3, "0-47"), ElementsAre(first, "0-47", second));
  EXPECT_THAT(Spread(4, "0-47"), ElementsAre(first, first, second, second));
  EXPECT_THAT(Spread(2, "0-7"), ElementsAre("0-7", "0-7"));
  EXPECT_THAT(Spread(2, "5-12"), ElementsAre("5-11 on 0", "5-12"));
  EXPECT_THAT(Spread(3, "11-12"), ElementsAre("11 on 0", "11 on 0", "12 on 1"));
}

TEST_F(TwoSockets, RanksMoveToTheirGpusWithinTheirMasks) {
  EXPECT_THAT(NearGpus({1, 0, std::nullopt}, "0-47"),
              ElementsAre("12-23,36-47 on 1", "0-11,24-35 on 0", "0-47"));
  EXPECT_THAT(NearGpus({0, 1}, "8-15"), ElementsAre("8-11 on 0", "12-15 on 1"));
  // With no core there, or too few, only the memory moves.
  EXPECT_THAT(NearGpus({1}, "0-7"), ElementsAre("0-7 on 1"));
  EXPECT_THAT(NearGpus({1, 1}, "0-12"), ElementsAre("0-12 on 1", "0-12 on 1"));
}

TEST(BindDeathTest, MovesRunningThreadsAndPrefersTheNode) {
  const auto bind = [] {
    const Topology topology = Topology::Read();
    const CpuSet one = ParseCpus(StrCat(sched_getcpu()));
    const std::vector<int> nodes = topology.NodesOf(one);
    absl::Notification bound;
    CpuSet of_thread;
    std::thread thread([&] {
      bound.WaitForNotification();
      of_thread = AllowedCpus();
    });
    Bind({one, nodes.empty() ? 0 : nodes[0]});
    bound.Notify();
    thread.join();
    int policy = MPOL_PREFERRED;  // It stays so where the kernel has no policies.
    syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
    std::_Exit(of_thread == one && AllowedCpus() == one && policy == MPOL_PREFERRED ? 0 : 1);
  };
  EXPECT_EXIT(bind(), testing::ExitedWithCode(0), "");
}

std::string Refusal(const std::vector<GpuClaim>& claims) {
  return std::string(CheckGpuClaims(claims).message());
}

TEST(GpuClaims, EachRankNeedsAWholeGpuOfItsOwn) {
  EXPECT_EQ(Refusal({{"GPU-a"}, {"GPU-b"}}), "");
  EXPECT_EQ(Refusal({{"MIG-a"}}), "");
  EXPECT_EQ(Refusal({{"GPU-a", "rank0"}, {"GPU-a", "rank1"}}), "");
  EXPECT_EQ(Refusal({{"GPU-a"}, {""}, {""}}), "");  // ChooseDevice counts these.
  EXPECT_THAT(Refusal({{"GPU-a"}, {"GPU-b"}, {"GPU-a"}}), HasSubstr("ranks 0 and 2 are both on"));
  EXPECT_THAT(Refusal({{"GPU-a"}, {"MIG-b"}}), HasSubstr("rank 1 has a MIG slice (MIG-b)"));
}

TEST(GpuClaims, SlurmsBindingIsBlamedOnlyIfItHidesAGpu) {
  const std::string option = "--gpus-per-task=1";
  EXPECT_THAT(Refusal({{"GPU-a", "", option}, {"", "", option}}), HasSubstr(option));
  EXPECT_EQ(Refusal({{"GPU-a", "", option}, {"GPU-b", "", option}}), "");
  EXPECT_EQ(Refusal({{"", "", option}, {"", "", option}}), "");  // A job on CPUs.
}

TaskEnvironment Task(const std::map<std::string, const char*>& variables) {
  return TaskEnvironment::Read(
      [&](const char* name) { return variables.contains(name) ? variables.at(name) : nullptr; });
}

TEST(TaskEnvironment, OnlySrunsOwnTasksAreAloneByMistake) {
  const std::pair step = {"SLURM_STEP_NUM_TASKS", "4"};
  EXPECT_THAT(std::string(Task({step}).CheckWorldSize(1).message()), HasSubstr("started 4 tasks"));
  EXPECT_OK(Task({step}).CheckWorldSize(4));
  EXPECT_OK(Task({{"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}}).CheckWorldSize(1));
  EXPECT_OK(Task({step, {"OMPI_COMM_WORLD_SIZE", "1"}}).CheckWorldSize(1));
  EXPECT_OK(Task({step, {"SLURM_PTY_PORT", "40000"}}).CheckWorldSize(1));
}

TEST(TaskEnvironment, NamesTheOptionThatBindsGpus) {
  const std::pair per_task = {"SLURM_GPUS_PER_TASK", "1"};
  EXPECT_EQ(Task({per_task}).gpu_binding, "--gpus-per-task=1");
  EXPECT_EQ(Task({per_task, {"SLURM_GPU_BIND", "none"}}).gpu_binding, "");
  EXPECT_EQ(Task({per_task, {"SLURM_TRES_BIND", "gres/gpu:none"}}).gpu_binding, "");
  EXPECT_EQ(Task({{"SLURM_GPU_BIND", "closest"}}).gpu_binding, "--gpu-bind=closest");
  EXPECT_EQ(Task({{"SLURMD_TRES_BIND", "gpu:single:1"}}).gpu_binding, "--gpu-bind=single:1");
  EXPECT_EQ(Task({{"SLURM_TRES_BIND", "gres/gpu:per_task:2"}}).gpu_binding, "--gpus-per-task=2");
  EXPECT_EQ(Task({{"SLURM_TRES_BIND", "gres/nic:closest"}}).gpu_binding, "");
}

TEST(TaskEnvironment, KnowsWhoPinnedTheRank) {
  const std::pair mpirun = {"OMPI_COMM_WORLD_SIZE", "2"};
  const std::pair unbound = {"OMPI_MCA_hwloc_base_binding_policy", "none"};
  const std::pair slurm = {"SLURM_JOB_ID", "7"};
  EXPECT_THAT(Task({mpirun, slurm}).unpinning_advice, HasSubstr("--bind-to none"));
  EXPECT_THAT(Task({mpirun, unbound, slurm}).unpinning_advice, HasSubstr("--cpus-per-task"));
  EXPECT_EQ(Task({mpirun, unbound}).unpinning_advice, "");
}

}  // namespace
}  // namespace lockstep
