#include "worker/cluster/death.h"

#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <map>

#include <absl/strings/str_cat.h>

#include "worker/cluster/host_memory.h"
#include "worker/cluster/link.h"

namespace lockstep {
namespace {

constexpr int kCrashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGSYS};
constexpr int kOthers[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};

std::atomic<const std::vector<int>*> listeners = nullptr;  // Never freed: a handler may be reading.
struct sigaction earlier_actions[NSIG];

void OnFatalSignal(int signal, siginfo_t* info, void* context) {
  const Message::Header words = {Message::Kind::kSignal, signal};
  for (const int socket : *listeners) send(socket, &words, sizeof(words), MSG_NOSIGNAL);
  const struct sigaction& earlier = earlier_actions[signal];
  sigaction(signal, &earlier, nullptr);
  // Open MPI has one for crashes, which prints the stack.
  if (earlier.sa_flags & SA_SIGINFO) earlier.sa_sigaction(signal, info, context);
  raise(signal);
}

void Catch(int signal, bool even_if_handled) {
  struct sigaction& earlier = earlier_actions[signal];
  sigaction(signal, nullptr, &earlier);
  if (earlier.sa_handler != SIG_DFL && !even_if_handled) return;
  struct sigaction action = {};
  action.sa_sigaction = OnFatalSignal;
  action.sa_flags = SA_SIGINFO;
  sigaction(signal, &action, nullptr);
}

}  // namespace

void SendLastWordsTo(const std::vector<int>& sockets) {
  static auto& lists = *new std::deque<std::vector<int>>;
  if (listeners.exchange(&lists.emplace_back(sockets)) != nullptr) return;
  for (const int signal : kCrashes) Catch(signal, /*even_if_handled=*/true);
  for (const int signal : kOthers) Catch(signal, /*even_if_handled=*/false);
}

std::string DescribeSignal(int signal) {
  // RHEL 8's glibc has no sigabbrev_np.
  static const std::map<int, std::string> kSignalNames = {
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGQUIT, "SIGQUIT"},
      {SIGSEGV, "SIGSEGV"}, {SIGSYS, "SIGSYS"},   {SIGTERM, "SIGTERM"}, {SIGUSR1, "SIGUSR1"},
      {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}};
  const bool crashed = std::ranges::count(kCrashes, signal) > 0;
  const auto named = kSignalNames.find(signal);
  return absl::StrCat(
      crashed ? "crashed with " : "was killed by ",
      named != kSignalNames.end() ? named->second : absl::StrCat("signal ", signal));
}

void OomWitness::Look() {
  constexpr size_t kNumRemembered = 10;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_look_) return;
  next_look_ = now + std::chrono::seconds(1);
  counts_.push_back(NumOomKills());
  if (counts_.size() > kNumRemembered) counts_.pop_front();
}

bool OomWitness::SawAKill() const { return NumOomKills() > counts_.front(); }

}  // namespace lockstep
