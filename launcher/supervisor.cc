#include "launcher/supervisor.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/time/time.h>
#include <glog/logging.h>

#include "launcher/cluster/banners.h"
#include "launcher/cluster/host_check.h"
#include "launcher/cluster/process.h"
#include "launcher/cluster/start_command.h"
#include "worker/base/clock.h"
#include "worker/base/console.h"
#include "worker/base/status.h"
#include "worker/cluster/host.h"
#include "worker/cluster/jury.h"

namespace lockstep {
namespace {

// What each way of ending a job gets before the next is tried: an order to rank 0, a signal to
// mpirun (which takes two seconds to pass it on and kill), then SIGKILL. A rank that was started
// directly has nobody to pass a signal on to.
constexpr absl::Duration kPatience = absl::Seconds(3);

void Relay(absl::string_view line) {
  std::ignore = WriteAll(STDERR_FILENO, absl::StrCat(line, "\n"));
}

// Open MPI 5's mpirun then exits with 0.
bool TellsOfALostHost(const std::string& banner) {
  return absl::StrContains(banner, "lost communication with a remote daemon");
}

class Supervisor {
 public:
  Supervisor(Process starter, const Ranks& ranks, const JobOptions& options, absl::Time form_by)
      : starter_(std::move(starter)), ranks_(ranks), options_(options), form_by_(form_by) {}

  Outcome Run(int orders_fd) {
    while (!starter_.ended()) {
      if (Process::Await(std::array{&starter_}, std::min({end_by_, form_by_, next_beat_}),
                         orders_fd)) {
        Obey(ReceiveOrder(orders_fd));
      }
      for (const auto& [text, is_error] : starter_.Read()) is_error ? OnLog(text) : OnOutput(text);
      if (SteadyNow() >= form_by_) GiveUpWaiting();
      if (SteadyNow() >= next_beat_) MissBeat();
      if (SteadyNow() >= end_by_) Escalate();
    }
    const std::vector<std::string> banners = banners_.Summaries();
    outcome_.died = !starter_.succeeded() || std::ranges::any_of(banners, TellsOfALostHost);
    if (outcome_.status.ok()) outcome_.status = ExplainEnd(banners);
    return outcome_;
  }

 private:
  void Obey(Order order) {
    outcome_.was_told_to_end = true;
    form_by_ = absl::InfiniteFuture();
    if (!outcome_.was_ready) {
      // Rank 0 is not listening yet, and there is nothing to lose.
      if (!has_signalled_) Escalate();
      return;
    }
    SendOrder(starter_.input(), order);
    const int grace = order == Order::kDrain ? options_.server.shutdown_timeout_seconds : 0;
    EndWithin(absl::Seconds(grace) + kPatience);
  }

  void EndWithin(absl::Duration time) { end_by_ = std::min(end_by_, SteadyNow() + time); }

  void Escalate() {
    starter_.Signal(std::exchange(next_signal_, SIGKILL));
    has_signalled_ = true;
    end_by_ = SteadyNow() + kPatience;
  }

  void GiveUpWaiting() {
    form_by_ = absl::InfiniteFuture();
    const auto name = [](std::string* out, const Layout::Host& host) { *out += host.name; };
    outcome_.status.Update(absl::DeadlineExceededError(absl::StrCat(
        "the ranks on ", absl::StrJoin(ranks_.layout.hosts, ", ", name),
        " did not meet within the --launch-timeout of ", options_.cluster.launch_timeout_seconds,
        " s; raise it",
        ranks_.layout.hosts.size() == 1
            ? ""
            : ", or set OMPI_MCA_btl_tcp_if_include to a network that is open between them")));
    Escalate();
  }

  // Beats are counted and not timed, so that a job that was suspended as a whole has missed one.
  void MissBeat() {
    silence_ += deadlines_.heartbeat();
    next_beat_ = SteadyNow() + deadlines_.heartbeat();
    if (silence_ < deadlines_.silence()) return;
    next_beat_ = absl::InfiniteFuture();
    const Layout::Host& host = ranks_.layout.hosts.front();
    outcome_.status.Update(absl::UnavailableError(absl::StrCat(
        "rank 0 on ", host.is_local ? HostName() : host.name, " has been silent for ",
        absl::FormatDuration(silence_), ": stopped, frozen or cut off (--step-timeout-seconds)")));
    Escalate();
  }

  void OnLog(const std::string& line) {
    if (!banners_.Take(line)) Relay(line);
  }

  void OnOutput(const std::string& text) {
    // With --tag-output or --label among the user's arguments, there is a prefix.
    const std::string line = text.substr(std::min(text.find(kReportMarker), text.size())) + "\n";
    if (line == kWorldFormedLine) {
      form_by_ = absl::InfiniteFuture();
    } else if (line == kAliveLine) {
      silence_ = absl::ZeroDuration();
      // Slurm suspends the ranks, but not a launcher on the login node.
      if (ranks_.layout.is_local() || ranks_.layout.starter == Starter::kMpirun) {
        next_beat_ = SteadyNow() + deadlines_.heartbeat();
      }
    } else if (const std::optional<Report> report = DecodeReport(line); !report) {
      ranks_.on_output ? ranks_.on_output(text) : Relay(text);
    } else if (!report->ok()) {
      // Ranks that are ended as they start up take each other's end for a failure.
      if (outcome_.was_ready || !outcome_.was_told_to_end) outcome_.status.Update(report->status());
      EndWithin(kPatience);
      // Across hosts, mpirun is still aborting by then, and answers a gentler signal by crashing.
      if (ranks_.layout.starter == Starter::kMpirun && !ranks_.layout.is_local()) {
        next_signal_ = SIGKILL;
      }
    } else if (!std::exchange(outcome_.was_ready, true) && !outcome_.was_told_to_end) {
      for (const std::string& banner : banners_.Summaries()) LOG(WARNING) << "Open MPI: " << banner;
      ranks_.on_ready(**report);
    }
  }

  // When no rank has reported a failure.
  absl::Status ExplainEnd(const std::vector<std::string>& banners) const {
    const bool is_a_server = static_cast<bool>(ranks_.on_ready);
    const bool may_end = outcome_.was_told_to_end || !is_a_server || outcome_.was_ready;
    if (has_signalled_ || (!outcome_.died && may_end)) return absl::OkStatus();
    std::string name = ranks_.layout.starter == Starter::kSrun ? "srun " : "mpirun ";
    if (is_direct_) name = absl::StrCat("rank 0 on ", HostName(), " ");
    return absl::InternalError(
        absl::StrCat("the job died ", outcome_.was_ready ? "while serving" : "before it was ready",
                     ": ", banners.empty() ? name + starter_.HowItEnded() : banners.front()));
  }

  Process starter_;
  const Ranks& ranks_;
  const JobOptions& options_;

  const Deadlines deadlines_ = {.step = absl::Seconds(options_.step_timeout_seconds)};
  const bool is_direct_ = StartsDirectly(ranks_.layout, options_.cluster);

  Banners banners_;
  Outcome outcome_;
  absl::Time form_by_;
  absl::Time end_by_ = absl::InfiniteFuture();
  absl::Time next_beat_ = absl::InfiniteFuture();
  absl::Duration silence_;
  int next_signal_ = is_direct_ ? SIGKILL : Process::kEnd;
  bool has_signalled_ = false;
};

absl::StatusOr<Invocation> CommandOf(const Ranks& ranks, const JobOptions& options) {
  std::vector<std::string> program = ranks.arguments;
  ASSIGN_OR_RETURN(const std::string worker, WorkerPath());
  program.insert(program.begin(), worker);
  Invocation command = StartCommand(ranks.layout, options.cluster, program);
  if (ranks.layout.starter == Starter::kMpirun && !ranks.layout.hosts.front().is_local) {
    WatchDaemons(command, options.step_timeout_seconds);
  }
  return command;
}

absl::StatusOr<Outcome> StartAndSupervise(const Ranks& ranks, const JobOptions& options) {
  ASSIGN_OR_RETURN(const Invocation command, CommandOf(ranks, options));
  if (ranks.layout.starter == Starter::kMpirun && !command.is_rank)
    RETURN_IF_ERROR(CheckTemporaryFolder());
  const int orders_fd = OrdersFromSignals().read_end.get();
  const absl::Time deadline = SteadyNow() + absl::Seconds(options.cluster.launch_timeout_seconds);
  RETURN_IF_ERROR(CheckHosts(ranks.layout, options.cluster, ranks.files, deadline, orders_fd));

  const Sweeper sweeper;
  ASSIGN_OR_RETURN(Process starter, StartRanks(command));
  return Supervisor(std::move(starter), ranks, options, deadline).Run(orders_fd);
}

}  // namespace

Outcome Supervise(const Ranks& ranks, const JobOptions& options) {
  const absl::StatusOr<Outcome> outcome = StartAndSupervise(ranks, options);
  if (absl::IsCancelled(outcome.status())) return {.was_told_to_end = true};
  return outcome.value_or(Outcome{.status = outcome.status()});
}

absl::Status PrintCommand(const Ranks& ranks, const JobOptions& options) {
  ASSIGN_OR_RETURN(const Invocation command, CommandOf(ranks, options));
  return Print(absl::StrCat(ranks.layout.Table(), command.ShellText(), "\n"));
}

void StopJob() { SendOrder(OrdersFromSignals().write_end.get(), Order::kStop); }

}  // namespace lockstep
