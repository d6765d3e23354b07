#include "launcher/supervisor.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <utility>

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include "launcher/mpirun.h"
#include "launcher/placement.h"
#include "worker/base/status.h"
#include "worker/cluster/launcher_channel.h"
#include "worker/fetch_model.h"

namespace lockstep {
namespace {

// What each way of ending a job gets before the next is tried: an order to rank 0, SIGTERM to
// mpirun (which takes two seconds to pass it on and kill), then SIGKILL.
constexpr absl::Duration kPatience = absl::Seconds(3);

class Supervisor {
 public:
  Supervisor(Mpirun mpirun, const ServerOptions& options, OnReady on_ready)
      : mpirun_(std::move(mpirun)), options_(options), on_ready_(std::move(on_ready)) {}

  absl::Status Run(int orders_fd) {
    std::array<pollfd, 2> inputs = {{{orders_fd, POLLIN}, {mpirun_.output.get(), POLLIN}}};
    for (bool running = true; running;) {
      const absl::Duration wait =
          std::clamp(deadline_ - absl::Now(), absl::ZeroDuration(), absl::Hours(1));
      const timespec timeout = absl::ToTimespec(wait);
      if (ppoll(inputs.data(), inputs.size(), &timeout, nullptr) < 0) continue;
      if (inputs[0].revents != 0) Obey(ReceiveOrder(orders_fd));
      if (inputs[1].revents != 0) running = ReadOutput();
      if (absl::Now() >= deadline_) Escalate();
    }
    const bool clean_exit = mpirun_.Reap();
    // Rank 0 removes it too, if it lives to.
    if (ready_ && !clean_exit) unlink(options_.endpoint_file.c_str());

    RETURN_IF_ERROR(failure_);
    if (next_signal_ == SIGKILL || (ordered_to_end_ && clean_exit)) return absl::OkStatus();
    return absl::InternalError(
        absl::StrCat("the job died ", ready_ ? "while serving" : "before it was ready",
                     "; the lines above name the rank and the cause, if mpirun lived to tell"));
  }

 private:
  void Obey(Order order) {
    ordered_to_end_ = true;
    if (!ready_) {
      // Rank 0 is not listening yet, and there is nothing to lose.
      if (next_signal_ == SIGTERM) Escalate();
      return;
    }
    SendOrder(mpirun_.input.write_end.get(), order);
    const int grace = order == Order::kDrain ? options_.shutdown_timeout_seconds : 0;
    EndWithin(absl::Seconds(grace) + kPatience);
  }

  void EndWithin(absl::Duration time) { deadline_ = std::min(deadline_, absl::Now() + time); }

  void Escalate() {
    kill(mpirun_.pid, std::exchange(next_signal_, SIGKILL));
    deadline_ = absl::Now() + kPatience;
  }

  // Returns false at the end of the output.
  bool ReadOutput() {
    std::array<char, 4096> buffer;
    const ssize_t size =
        TEMP_FAILURE_RETRY(read(mpirun_.output.get(), buffer.data(), buffer.size()));
    if (size <= 0) return false;
    for (const char c : absl::string_view(buffer.data(), size)) {
      line_ += c;
      if (c == '\n') OnLine(std::exchange(line_, ""));
    }
    return true;
  }

  void OnLine(const std::string& line) {
    if (line == kWorldFormedLine) return;
    const std::optional<Report> report = DecodeReport(line);
    if (!report) {
      std::cerr << line;
    } else if (!report->ok()) {
      failure_.Update(report->status());
      EndWithin(kPatience);
    } else if (!std::exchange(ready_, true) && !ordered_to_end_) {
      on_ready_(**report);
    }
  }

  Mpirun mpirun_;
  const ServerOptions& options_;
  OnReady on_ready_;

  std::string line_;
  bool ready_ = false;
  bool ordered_to_end_ = false;
  absl::Status failure_;
  absl::Time deadline_ = absl::InfiniteFuture();
  int next_signal_ = SIGTERM;
};

}  // namespace

absl::Status SuperviseJob(const Launch& launch, OnReady on_ready) {
  const JobOptions& options = launch.options;
  ASSIGN_OR_RETURN(const int num_ranks, CheckLaunch(options));
  ASSIGN_OR_RETURN(const std::filesystem::path tokenizer, FetchTokenizer(options));
  ASSIGN_OR_RETURN(const std::filesystem::path folder, FetchModel(options, num_ranks));
  LogNotes(launch);
  WarnIfExposed(options.server.listen);

  // The workers get the folders, so they need no network.
  std::vector<std::string> arguments = {absolute(folder), "--supervised",
                                        "--model-as-typed=" + options.source.model};
  arguments.insert(arguments.end(), launch.worker_flags.begin(), launch.worker_flags.end());
  if (!tokenizer.empty()) arguments.push_back("--tokenizer=" + absolute(tokenizer).string());
  const int orders_fd = OrdersFromSignals().read_end.get();
  ASSIGN_OR_RETURN(Mpirun mpirun, Mpirun::Start(num_ranks, arguments));
  return Supervisor(std::move(mpirun), options.server, std::move(on_ready)).Run(orders_fd);
}

void StopJob() { SendOrder(OrdersFromSignals().write_end.get(), Order::kStop); }

}  // namespace lockstep
