#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "launcher/doctor/findings.h"
#include "launcher/doctor/report.h"
#include "tests/support/status.h"
#include "tests/support/thread_world.h"
#include "worker/doctor/all_reduce.h"

namespace lockstep {
namespace {

using absl::StrCat;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;
using Outcome = AllReduceFacts::Outcome;

constexpr int64_t kGiB = 1 << 30;

// Hosts a and b, with two GPUs each.
Examination Healthy() {
  Examination examination = {.model_folder = "/models/m"};
  for (int rank = 0; rank < 4; ++rank) {
    const int node = rank % 2;
    examination.ranks.push_back(
        {.rank = rank,
         .host = {rank < 2 ? "a" : "b", "0.1.0", "Open MPI v4.1.4", 32, 2, 64 * kGiB, {}, true},
         .cpu = {node == 0 ? "0-15" : "16-31", {node}, 16},
         .gpu = GpuFacts{.versions = {"580.65.06", "13.0", "13.0", "2.28.9"},
                         .name = "A100",
                         .claim = {StrCat("GPU-", rank)},
                         .numa_node = node,
                         .total_bytes = 40 * kGiB,
                         .others_bytes = 4 << 20,
                         .peers = {{rank ^ 1, PeerPath::kNvLink}}},
         .all_reduce = {Outcome::kCorrect, "", "NCCL", {{1, 8192, 25e-6}, {512, 4 << 20, 2e-3}}}});
  }
  return examination;
}

// The findings, a line each, after `change` to the ranks from `first` on.
std::vector<std::string> FindingsIf(const std::function<void(RankFacts&)>& change, int first = 0,
                                    int num_ranks = 4) {
  Examination examination = Healthy();
  examination.ranks.resize(num_ranks);
  for (int rank = first; rank < num_ranks; ++rank) change(examination.ranks[rank]);
  std::vector<std::string> lines;
  for (const Finding& finding : Judge(examination)) {
    EXPECT_NE(finding.fix, "") << finding.problem;
    lines.push_back(StrCat(finding.severity == Finding::Severity::kError ? "error" : "warning", " ",
                           absl::StrJoin(finding.hosts, ","), ": ", finding.problem, " => ",
                           finding.fix));
  }
  return lines;
}

auto Only(const std::string& start, const std::string& part) {
  return ElementsAre(AllOf(StartsWith(start), HasSubstr(part)));
}

TEST(Judge, HostsMustAgreeOnVersions) {
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.host.lockstep_version = "0.2.0"; }, 2),
              Only("error :", "lockstep: 0.1.0 on a, 0.2.0 on b"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu->versions.nccl = "2.27.3"; }, 2),
              Only("error :", "NCCL: 2.27.3 on b, 2.28.9 on a"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu->versions.driver = "590.1"; }, 2),
              Only("warning :", "driver"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu->versions.driver = ""; }, 2), IsEmpty());
}

TEST(Judge, Nccl226MattersOnlyIfItIsCalledWithoutBlocking) {
  const auto old = [](RankFacts& r) { r.gpu->versions.nccl = "2.26.2"; };
  EXPECT_THAT(FindingsIf(old), Only("warning a,b:", "NCCL_COMM_BLOCKING=1"));
  EXPECT_THAT(FindingsIf(old, 0, 1), IsEmpty());
  EXPECT_THAT(FindingsIf([&](RankFacts& r) { old(r), r.gpu->nccl_blocks = true; }), IsEmpty());
}

TEST(Judge, LimitsMatterOnlyWhereTheyAreMet) {
  const auto docker = [](RankFacts& r) { r.host.shared_memory_free_bytes = 64 << 20; };
  EXPECT_THAT(FindingsIf(docker, 2), Only("warning b: /dev/shm has 64.0 MiB", "--shm-size"));
  EXPECT_THAT(FindingsIf(docker, 0, 1), IsEmpty());
  EXPECT_THAT(FindingsIf([&](RankFacts& r) { docker(r), r.gpu.reset(); }), IsEmpty());

  const auto locked = [](RankFacts& r) { r.host.locked_memory_bytes = 64 << 10; };
  EXPECT_THAT(FindingsIf(locked), Only("warning a,b:", "memlock"));
  EXPECT_THAT(FindingsIf(locked, 0, 2), IsEmpty());
  EXPECT_THAT(FindingsIf([&](RankFacts& r) { locked(r), r.host.has_infiniband = false; }),
              IsEmpty());
}

TEST(Judge, WarnsOfWhatSlowsAJob) {
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu->others_bytes = 10 * kGiB; }, 3),
              Only("warning b:", "10.0 GiB of rank 3's GPU"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu->peers[0].path = PeerPath::kNone; }, 2),
              Only("warning b:", "no peer access"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu->p2p_disabled = true; }),
              Only("warning a,b:", "unset it"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.cpu.numa_nodes = {0}; }, 3),
              Only("warning b:", "rank 3's GPU is on NUMA node 1"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.cpu.unpinning_advice = "--bind-to none"; }),
              Only("warning a,b:", "=> --bind-to none"));
}

TEST(Judge, AMissingGpuIsToldOnceWithItsCause) {
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu = {.error = "none is visible"}; }, 3),
              Only("error b: a rank has no GPU: none is visible", "--device cpu"));
  EXPECT_THAT(FindingsIf([](RankFacts& r) { r.gpu = {.error = "it is old; upgrade"}; }, 2),
              ElementsAre("error b: it is old => upgrade"));
  const auto bound = [](RankFacts& r) {
    r.gpu = {.error = "none is visible", .claim = {.slurm_binding = "--gpus-per-task=1"}};
  };
  EXPECT_THAT(FindingsIf(bound, 1), Only("error :", "=> ask for --gpus-per-node"));
}

TEST(Judge, TheFixForAnAllReduceSuitsTheJob) {
  const auto freeze = [](RankFacts& r) { r.all_reduce = {Outcome::kUnfinished}; };
  EXPECT_THAT(FindingsIf(freeze, 1, 2), Only("error : the all-reduce did not", "P2P_DISABLE=1"));
  EXPECT_THAT(FindingsIf(freeze, 1, 2), ElementsAre(Not(HasSubstr("NCCL_SOCKET_IFNAME"))));
  EXPECT_THAT(FindingsIf(freeze), Only("error :", "NCCL_SOCKET_IFNAME"));
  EXPECT_THAT(FindingsIf([&](RankFacts& r) { freeze(r), r.gpu.reset(); }),
              Only("error :", "btl_tcp_if_include"));
  const auto fail = [](RankFacts& r) {
    r.all_reduce = {r.rank == 3 ? Outcome::kFailed : Outcome::kUnfinished, "wrong values; advice"};
  };
  EXPECT_THAT(FindingsIf(fail), Only("error :", "failed: wrong values =>"));
}

TEST(Report, ShowsHostsThenTheAllReduceThenWhatIsWrong) {
  Examination examination = Healthy();
  EXPECT_THAT(Judge(examination), IsEmpty());
  examination.ranks.resize(2);
  examination.ranks[0].gpu->others_bytes = 10 * kGiB;
  examination.ranks[1].model_error = "a file is cut short";
  EXPECT_EQ(TextReport(examination, Judge(examination)), R"(Host a
  lockstep       0.1.0
  MPI            Open MPI v4.1.4
  driver         580.65.06, for CUDA up to 13.0
  CUDA           13.0
  NCCL           2.28.9
  cores          32, on 2 NUMA nodes
  /dev/shm       64.0 GiB free
  locked memory  unlimited
  model          /models/m

  rank  CPUs   node  threads  GPU   node  memory    others hold  UUID
  0     0-15   0     16       A100  0     40.0 GiB  10.0 GiB     GPU-0
  1     16-31  1     16       A100  1     40.0 GiB  4.0 MiB      GPU-1

  peer access  to 0    to 1
  from 0       -       NVLink
  from 1       NVLink  -

All-reduce: correct on 2 ranks, over NCCL
  1 token     8.0 KiB   25.0 us
  512 tokens  4.0 MiB    2.0 ms  2.10 GB/s

error on a: a file is cut short
  fix: download or copy the model again

warning on a: other processes hold 10.0 GiB of rank 0's GPU
  fix: stop them (nvidia-smi lists them), or name other GPUs in CUDA_VISIBLE_DEVICES

1 error would stop a job.
)");
}

TEST(Facts, AreOneLineThatOtherVersionsCanRead) {
  RankFacts facts = Healthy().ranks[3];
  facts.model_error = "two\nlines";
  const std::string line = EncodeFacts(facts);
  EXPECT_EQ(line.find('\n'), line.size() - 1);
  EXPECT_EQ(EncodeFacts(DecodeFacts("3: " + line).value_or(RankFacts())), line);
  EXPECT_EQ(DecodeFacts(R"(lockstep-facts {"rank": 2, "new": 1})").value_or(RankFacts()).rank, 2);
  EXPECT_FALSE(DecodeFacts(line.substr(0, 100)));
  EXPECT_FALSE(DecodeFacts("NCCL version 2.28\n"));
}

// Spoils what a sound reducer returns.
class Spoiler final : public Reducer {
 public:
  Spoiler(Reducer& sound, void (*spoil)(std::span<float>)) : sound_(sound), spoil_(spoil) {}

  std::string transport() const override { return sound_.transport(); }
  int value_bytes() const override { return sound_.value_bytes(); }
  absl::StatusOr<absl::Duration> Sum(std::span<float> values, int num_rounds) override {
    const absl::StatusOr<absl::Duration> time = sound_.Sum(values, num_rounds);
    spoil_(values);
    return time;
  }

 private:
  Reducer& sound_;
  void (*spoil_)(std::span<float>);
};

TEST(AllReduce, WrongValuesAreNoticed) {
  RunRanks(3, [](World& world) {
    const auto reducer = CreateReducer(world, nullptr, 32, absl::InfiniteDuration());
    ASSERT_OK(reducer.status());
    for (const auto spoil : {+[](std::span<float> v) { v.back() = NAN; },
                             +[](std::span<float> v) { std::ranges::rotate(v, v.begin() + 16); }}) {
      Spoiler spoiler(**reducer, spoil);
      EXPECT_TRUE(absl::IsDataLoss(TimeAllReduces(world, spoiler, 32).status()));
    }
  });
}

}  // namespace
}  // namespace lockstep
