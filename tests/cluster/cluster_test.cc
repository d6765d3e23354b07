#include "tests/support/status.h"
#include "tests/support/thread_world.h"
#include "worker/cluster/host.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/cluster/watchdog.h"

namespace lockstep {
namespace {

TEST(Devices, ARankTakesItsOwnEntryAndNoOther) {
  EXPECT_EQ(VisibleDeviceFor(nullptr, 2), "2");
  EXPECT_EQ(VisibleDeviceFor("4,5,6,7", 1), "5");
  EXPECT_EQ(VisibleDeviceFor("GPU-aa, GPU-bb,", 1), "GPU-bb");
  EXPECT_EQ(VisibleDeviceFor("4", 1), "");
  EXPECT_EQ(VisibleDeviceFor("", 0), "");
}

TEST(World, AllRanksHearTheFirstFailure) {
  RunRanks(4, [](World& world) {
    EXPECT_OK(world.Agree(absl::OkStatus()));
    const absl::Status own[] = {absl::OkStatus(), absl::OkStatus(), absl::NotFoundError("no file"),
                                absl::InternalError("a longer story")};
    EXPECT_EQ(world.Agree(own[world.rank()]), absl::NotFoundError("rank 2: no file"));
  });
}

TEST(WatchdogDeathTest, EndsAProcessThatIsStuckAndNoOther) {
  const auto hang = [] {
    {
      const Watchdog dismissed(absl::Hours(1), "too soon");
    }
    const Watchdog watchdog(absl::Milliseconds(1), "stuck");
    absl::Notification().WaitForNotification();
  };
  EXPECT_EXIT(hang(), testing::ExitedWithCode(1), "^lockstep-worker: stuck\n$");
}

TEST(Host, RanksDivideIt) {
  const RankResources whole = ShareHost(*SoloWorld());
  RunRanks(2, [&](World& world) {
    const RankResources half = ShareHost(world);
    EXPECT_EQ(half.memory_bytes, whole.memory_bytes / 2);
    EXPECT_EQ(half.num_threads, std::max(whole.num_threads / 2, 1));
  });
}

TEST(LauncherChannel, AReportIsOneLineWhateverItSays) {
  for (const Report& report : {Report(Addresses{"[::1]:50051", "[::1]:80"}),
                               Report(absl::NotFoundError("no \"file\"\nlockstep-report 0 x"))}) {
    const std::string line = EncodeReport(report);
    EXPECT_EQ(line.find('\n'), line.size() - 1);
    EXPECT_EQ(DecodeReport(line), report);
  }
  EXPECT_EQ(DecodeReport("NCCL version 2.28\n"), std::nullopt);
}

TEST(LauncherChannel, ALauncherThatIsGoneMeansStop) {
  Pipe pipe;
  SendOrder(pipe.write_end.get(), Order::kDrain);
  pipe.write_end = UniqueFd();
  EXPECT_EQ(ReceiveOrder(pipe.read_end.get()), Order::kDrain);
  EXPECT_EQ(ReceiveOrder(pipe.read_end.get()), Order::kStop);
}

}  // namespace
}  // namespace lockstep
