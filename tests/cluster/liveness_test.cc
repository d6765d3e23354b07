#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>

#include "tests/support/status.h"
#include "worker/cluster/jury.h"
#include "worker/cluster/link.h"
#include "worker/cluster/rendezvous.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

constexpr Deadlines kDeadlines = {absl::Seconds(30), absl::Seconds(120)};
constexpr Vitals kWorking = {.phase = Phase::kStepping, .moved = true};
constexpr Vitals kStuck = {.phase = Phase::kStepping};
constexpr Vitals kWaiting = {.phase = Phase::kStepping, .awaits_peers = true};

Vitals OnGpuAt(uint32_t mark) {
  return {.phase = Phase::kStepping, .awaits_device = true, .device_mark = mark};
}

// The verdict within an hour, on ranks that keep sending these heartbeats or none.
std::string Trial(const std::vector<std::optional<Vitals>>& ranks) {
  Jury jury({"a", "a", "b"}, 0, kDeadlines);
  for (absl::Duration time; time < absl::Hours(1); time += kDeadlines.heartbeat()) {
    jury.Pass(kDeadlines.heartbeat());
    for (int rank = 0; rank < 3; ++rank) {
      if (ranks[rank]) jury.Hear(rank, *ranks[rank]);
    }
    if (const auto verdict = jury.Judge()) return verdict->line;
  }
  return "none";
}

TEST(Jury, OneRanksProgressOrAnIdleLeaderKeepsTheJobAlive) {
  EXPECT_EQ(Trial({kWaiting, kWorking, kWaiting}), "none");
  EXPECT_EQ(Trial({Vitals{.phase = Phase::kIdle}, kWaiting, kWaiting}), "none");
}

TEST(Jury, SilenceIsDeclaredInTimeToEndTheJob) {
  EXPECT_THAT(Trial({kWorking, kWorking, std::nullopt}),
              StartsWith("rank 2 on b has been silent for 20s"));
}

TEST(Jury, AHangIsBlamedOnWhoeverTheOthersWaitFor) {
  EXPECT_THAT(Trial({kWaiting, kStuck, OnGpuAt(1)}),
              StartsWith("rank 1 on a made no progress for 30s"));
  EXPECT_THAT(Trial({OnGpuAt(8), OnGpuAt(8), OnGpuAt(7)}), StartsWith("the GPU of rank 2 on b "));
  EXPECT_THAT(Trial({kWaiting, kWaiting, kWaiting}), HasSubstr("each waits for the others"));
  EXPECT_THAT(Trial({Vitals{.phase = Phase::kLoading}, kWaiting, kWaiting}),
              StartsWith("rank 0 on a made no progress for 2m while loading weights"));
}

TEST(Jury, SuspendedTimeDoesNotCount) {
  Jury jury({"a", "a"}, 0, kDeadlines);
  jury.Pass(absl::Hours(8));
  EXPECT_FALSE(jury.Judge());
}

TEST(Pulse, AGpuMovesOnlyWhenItsMarkDoes) {
  Pulse pulse;
  uint32_t mark = 0;
  pulse.FollowDevice(&mark);
  EXPECT_FALSE(pulse.Read().moved);
  mark = 3;
  EXPECT_TRUE(pulse.Read().moved);
  EXPECT_FALSE(pulse.Read().moved);
}

UniqueFd Stranger(const Door& door, const std::string& words) {
  UniqueFd stranger(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = {AF_INET, htons(door.invitation().port), {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(connect(stranger.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
            0);
  EXPECT_TRUE(WriteAll(stranger.get(), words));
  return stranger;
}

TEST(Door, AdmitsOnlyTheTokenAndWaitsForNoStranger) {
  const absl::StatusOr<Door> door = Door::Open(/*to_other_hosts=*/false);
  ASSERT_TRUE(door.ok());
  const std::string wrong_token = std::string(16, 'x') + std::string("\1\0\0\0", 4);
  std::vector<UniqueFd> strangers;
  for (int i = 0; i < 300; ++i) strangers.push_back(Stranger(*door, i % 2 ? "" : "GET /"));
  strangers.push_back(Stranger(*door, wrong_token));

  auto admitted = std::async(std::launch::async, [&] { return door->Admit(2, absl::Minutes(1)); });
  absl::StatusOr<UniqueFd> own = Knock(door->addresses(), door->invitation(), 1, absl::Minutes(1));
  ASSERT_TRUE(own.ok());
  Link leader(std::move(admitted.get()[1]));
  Link(*std::move(own)).Send({{Message::Kind::kFailure, 7}, "from rank 1"});
  std::vector<Message> messages;
  while (leader.Receive(messages)) std::this_thread::yield();
  ASSERT_EQ(messages.size(), 1);
  EXPECT_EQ(messages[0].text, "from rank 1");
}

TEST(Door, AFollowerDoesNotJoinAnotherJob) {
  const absl::StatusOr<Door> door = Door::Open(/*to_other_hosts=*/false);
  ASSERT_TRUE(door.ok());
  constexpr absl::Duration kTimeout = absl::Milliseconds(100);
  auto admitted = std::async(std::launch::async, [&] { return door->Admit(2, kTimeout); });
  Invitation other = door->invitation();
  ++other.greeting[0];
  EXPECT_THAT(std::string(Knock(door->addresses(), other, 1, kTimeout).status().message()),
              HasSubstr("cannot reach rank 0"));
  EXPECT_FALSE(admitted.get()[1]);
}

}  // namespace
}  // namespace lockstep
