#include "worker/cluster/watcher.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <utility>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <glog/logging.h>

#include "worker/cluster/host.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/cluster/mpirun.h"
#include "worker/cluster/rendezvous.h"
#include "worker/cluster/watchdog.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Message::Kind;

constexpr absl::Duration kJoinTimeout = absl::Seconds(20);
constexpr unsigned kSecondsToExit = 3;
// Phases are short then, and a verdict should name the right one.
constexpr absl::Duration kStartUpHeartbeat = absl::Milliseconds(10);

// An error of MPI or NCCL is often the echo of a death, which makes the better verdict. So a
// failure waits this long; and so does a rank for another to speak, since its exit ends the job.
constexpr absl::Duration kDeference = absl::Milliseconds(200);

// Equal for processes that have this namespace of one kernel in common.
std::string Namespace(const char* kind) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  const auto id = std::filesystem::read_symlink(absl::StrCat("/proc/self/ns/", kind), ignored);
  return absl::StrCat(HostName(), " ", boot, " ", id.string());
}

// By the peer's rank.
absl::StatusOr<std::vector<UniqueFd>> Connect(World& world) {
  std::vector<UniqueFd> sockets(world.size());
  if (world.size() == 1) return sockets;
  const std::vector<std::string> networks = world.AllGatherText(Namespace("net"));
  const bool spans_hosts = std::ranges::count(networks, networks[0]) < world.size();
  const bool leads = world.rank() == 0;
  ASSIGN_OR_RETURN(const Door door, world.Agree(leads ? Door::Open(spans_hosts) : Door()));
  const Invitation invitation = world.AllGatherValue(door.invitation())[0];
  const std::vector<std::string> addresses =
      absl::StrSplit(world.AllGatherText(absl::StrJoin(door.addresses(), " "))[0], ' ');
  world.Barrier();  // Everyone has those before rank 0 stops driving MPI.
  absl::StatusOr<UniqueFd> own = UniqueFd();
  if (leads) {
    sockets = door.Admit(world.size(), kJoinTimeout + absl::Seconds(1));
  } else {
    own = Knock(addresses, invitation, world.rank(), kJoinTimeout);
  }
  ASSIGN_OR_RETURN(sockets[0], world.Agree(std::move(own)));
  return sockets;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Watcher>> Watcher::Start(World& world, Deadlines deadlines,
                                                        OnVerdict on_verdict) {
  const std::vector<std::string> hosts = world.AllGatherText(HostName());
  const std::vector<std::string> spaces = world.AllGatherText(Namespace("pid"));
  const std::vector<pid_t> pids = world.AllGatherValue(getpid());
  std::vector<Process> processes;
  for (int rank = 0; rank < world.size(); ++rank) {
    processes.push_back({hosts[rank], pids[rank], spaces[rank] == spaces[world.rank()]});
  }
  deadlines = world.AllGatherValue(deadlines)[0];
  ASSIGN_OR_RETURN(std::vector<UniqueFd> sockets, Connect(world));
  return std::unique_ptr<Watcher>(new Watcher(
      world, std::move(processes), hosts, std::move(sockets), deadlines, std::move(on_verdict)));
}

Watcher::Watcher(World& world, std::vector<Process> processes, std::vector<std::string> hosts,
                 std::vector<UniqueFd> sockets, Deadlines deadlines, OnVerdict on_verdict)
    : world_(world),
      rank_(world.rank()),
      processes_(std::move(processes)),
      deadlines_(deadlines),
      on_verdict_(std::move(on_verdict)),
      jury_(std::move(hosts), rank_, deadlines) {
  std::vector<int> fds;
  for (int peer = 0; peer < world.size(); ++peer) {
    if (!sockets[peer]) continue;
    fds.push_back(sockets[peer].get());
    links_.try_emplace(peer, std::move(sockets[peer]));
  }
  SendLastWordsTo(fds);
  thread_ = std::thread([this] { Run(); });
  world_.set_lifeline(this);
}

Watcher::~Watcher() {
  process_pulse.Enter(Phase::kStopping);
  world_.Barrier();  // Still watched, since some ranks take longer to come here.
  world_.set_lifeline(nullptr);
  dismissed_ = true;
  Wake();
  thread_.join();
  SendLastWordsTo({});
  const Watchdog stuck(deadlines_.step, "another rank died or froze as the job was ending");
  world_.Barrier();  // No socket closes while anyone listens.
}

void Watcher::RelaySignals() {
  const int fd = OrdersFromSignals().read_end.get();
  world_.Barrier();
  if (rank_ == 0) return;
  orders_fd_ = fd;
  Wake();
}

void Watcher::Ring(int64_t number) { SendToAll({{Kind::kRing, number}}); }

bool Watcher::SleepUntilRung(int64_t number, absl::Duration timeout) {
  const auto rung = [&] { return last_rung_ >= number; };
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&rung), timeout);
}

void Watcher::Abandon(const absl::Status& failure) {
  {
    const absl::MutexLock lock(&mutex_);
    own_failure_.Update(failure);
  }
  Wake();
  while (true) pause();
}

void Watcher::Run() {
  pthread_setname_np(pthread_self(), "watcher");
  absl::Duration until_beat;
  for (Clock::time_point then = Clock::now(); !dismissed_;) {
    if (until_beat <= absl::ZeroDuration()) until_beat = Beat();
    const std::vector<int> ready =
        AwaitInput(failure_.ok() ? until_beat : std::min(until_beat, kDeference - failure_age_));
    const Clock::time_point now = Clock::now();
    const absl::Duration passed = absl::FromChrono(now - std::exchange(then, now));
    until_beat -= passed;
    jury_.Pass(passed);
    if (!failure_.ok()) failure_age_ += passed;
    for (const int peer : ready) ReadFrom(peer);
    if (failure_age_ >= kDeference) Pronounce({std::string(failure_.message())}, failure_.code());
    if (const std::optional<Verdict> verdict = jury_.Judge()) Pronounce(*verdict);
  }
}

// Returns the time until the next.
absl::Duration Watcher::Beat() {
  const Vitals vitals = process_pulse.Read();
  if (rank_ == 0) jury_.Hear(0, vitals);
  SendToAll({{.kind = Kind::kHeartbeat, .vitals = vitals}});
  if (!links_.empty() && (rank_ == 0 || SpeaksForRankZero())) oom_.Look();
  return vitals.phase < Phase::kStepping ? kStartUpHeartbeat : deadlines_.heartbeat();
}

// Deals with what this process has to say, and returns the ranks that have something.
std::vector<int> Watcher::AwaitInput(absl::Duration timeout) {
  std::vector<pollfd> inputs = {{wake_.read_end.get(), POLLIN}, {orders_fd_, POLLIN}};
  for (const auto& [peer, link] : links_) inputs.push_back({link.fd(), POLLIN});
  const timespec time = absl::ToTimespec(timeout);
  ppoll(inputs.data(), inputs.size(), &time, nullptr);

  if (char byte = 0; inputs[0].revents != 0 && read(inputs[0].fd, &byte, 1) == 1) {
    const absl::MutexLock lock(&mutex_);
    if (!own_failure_.ok()) NoteFailure(rank_, own_failure_);
  }
  if (inputs[1].revents != 0) {
    SendToAll({{Kind::kOrder, static_cast<char>(ReceiveOrder(inputs[1].fd))}});
  }
  std::vector<int> ready;
  for (auto input = inputs.begin() + 2; const auto& [peer, link] : links_) {
    if (input++->revents != 0) ready.push_back(peer);
  }
  return ready;
}

void Watcher::ReadFrom(int rank) {
  std::vector<Message> messages;
  const bool is_open = links_.at(rank).Receive(messages);
  for (const Message& message : messages) Obey(rank, message);
  if (is_open) return;
  const bool out_of_memory = processes_[rank].is_near && oom_.SawAKill();
  Pronounce(jury_.Departure(rank, out_of_memory ? "was killed, most likely for lack of memory,"
                                                : "was killed (SIGKILL, or a sudden exit)"));
}

void Watcher::Obey(int rank, const Message& message) {
  const int64_t number = message.header.number;
  switch (message.header.kind) {
    case Kind::kHeartbeat:
      return jury_.Hear(rank, message.header.vitals);
    case Kind::kRing: {
      const absl::MutexLock lock(&mutex_);
      last_rung_ = number;
      return;
    }
    case Kind::kVerdict:
      return Leave(static_cast<int>(number));
    case Kind::kOrder:
      return SendOrder(OrdersFromSignals().write_end.get(), static_cast<Order>(number));
    case Kind::kFailure:
      return NoteFailure(rank, {static_cast<absl::StatusCode>(number), message.text});
    case Kind::kSignal:
      // If the whole job is being ended, nobody is to blame, and this rank's turn is next.
      if (number == SIGTERM || number == SIGINT) absl::SleepFor(kDeference);
      return Pronounce(jury_.Departure(rank, DescribeSignal(static_cast<int>(number))));
  }
}

void Watcher::NoteFailure(int rank, const absl::Status& failure) {
  if (rank_ == 0) return failure_.Update(WithContext(jury_.Name(rank), failure));
  SendToAll({{Kind::kFailure, failure.raw_code()}, std::string(failure.message())});
}

void Watcher::SendToAll(const Message& message) {
  for (auto& [peer, link] : links_) link.Send(message);
}

void Watcher::Wake() const { std::ignore = WriteAll(wake_.write_end.get(), "!"); }

// Just one does, and if possible one that would outlive rank 0's host.
bool Watcher::SpeaksForRankZero() const {
  const auto far = std::ranges::find_if(
      processes_, [&](const Process& process) { return process.host != processes_[0].host; });
  return rank_ == (far == processes_.end() ? 1 : far - processes_.begin());
}

void Watcher::Pronounce(const Verdict& verdict, absl::StatusCode code) {
  alarm(kSecondsToExit);
  // First, so that no follower takes the silence that follows for a freeze.
  if (rank_ == 0) SendToAll({{Kind::kVerdict, verdict.frozen_rank}});
  if (rank_ == 0 || SpeaksForRankZero()) on_verdict_({code, verdict.line});
  const bool may_be_cut_off =
      verdict.frozen_rank >= 0 && processes_[verdict.frozen_rank].host != processes_[rank_].host;
  if (rank_ != 0 || may_be_cut_off) absl::SleepFor(kDeference);
  if (may_be_cut_off) DismissMpirun();
  Exit(verdict.frozen_rank);
}

// Once rank 0 has told its clients and gone. mpirun may kill it as soon as any other rank exits.
void Watcher::Leave(int frozen_rank) {
  pollfd end = {links_.at(0).fd(), POLLRDHUP};
  TEMP_FAILURE_RETRY(poll(&end, 1, kSecondsToExit * 1000));
  Exit(frozen_rank);
}

void Watcher::Exit(int frozen_rank) const {
  if (frozen_rank >= 0 && processes_[frozen_rank].is_near) {
    kill(processes_[frozen_rank].pid, SIGKILL);
  }
  RemoveSessionFolder();
  std::_Exit(1);
}

}  // namespace lockstep
