#include "launcher/cluster/host_check.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <list>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "launcher/cluster/banners.h"
#include "launcher/cluster/process.h"
#include "launcher/cluster/start_command.h"
#include "worker/base/clock.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

// Gets the worker, then the files. It always succeeds, so that any failure is one of reaching it.
constexpr char kScript[] = R"(
for file; do [ -r "$file" ] || { echo "lockstep-lacks $file"; exit 0; }; done
said=$("$1" --version 2>&1) && echo "lockstep-has" || echo "lockstep-fails" $said
)";

class Probe {
 public:
  Probe(std::string host, Process process) : host_(std::move(host)), process_(std::move(process)) {}

  const std::string& host() const { return host_; }
  Process& process() { return process_; }

  void Read() {
    for (const auto& [text, is_error] : process_.Read()) {
      absl::string_view line = absl::StripAsciiWhitespace(text);
      // With --tag-output or --label among the user's arguments, there is a prefix.
      if (const size_t start = line.find("lockstep-"); !is_error && start != line.npos) {
        answer_ = std::string(line.substr(start));
      } else if (!banners_.Take(text) && !line.empty()) {
        complaint_ = std::string(line);
      }
    }
  }

  absl::Status Verdict(const ClusterOptions& options) {
    absl::string_view answer = answer_;
    if (answer == "lockstep-has") return absl::OkStatus();
    if (absl::ConsumePrefix(&answer, "lockstep-lacks ")) {
      return absl::NotFoundError(absl::StrCat(
          host_, " cannot read ", answer, "; share it or copy it, to the same path on every host"));
    }
    if (absl::ConsumePrefix(&answer, "lockstep-fails")) {
      return absl::FailedPreconditionError(
          absl::StrCat(host_, " cannot run lockstep-worker:", answer,
                       "; install its libraries there, or add -x LD_LIBRARY_PATH"));
    }
    // What ssh, the far shell or srun has said is more exact than mpirun's guesses.
    const std::vector<std::string> banners = banners_.Summaries();
    const std::string cause = complaint_.empty() && !banners.empty() ? banners.front() : complaint_;
    return absl::UnavailableError(absl::StrCat(
        process_.ended() ? "cannot start a rank on " + host_
                         : absl::StrCat(host_, " did not answer within the --launch-timeout of ",
                                        options.launch_timeout_seconds, " s"),
        cause.empty() ? "" : " (" + cause + ")",
        "; it must be up, have Open MPI, and let us in without a prompt"));
  }

 private:
  std::string host_;
  Process process_;
  Banners banners_;
  std::string answer_;
  std::string complaint_;  // The last.
};

}  // namespace

absl::Status CheckHosts(const Layout& layout, const ClusterOptions& options,
                        const std::vector<std::string>& files, absl::Time deadline,
                        int interrupt_fd) {
  ASSIGN_OR_RETURN(const std::string worker, WorkerPath());
  std::vector<std::string> program = {"/bin/sh", "-c", kScript, "sh", worker};
  program.insert(program.end(), files.begin(), files.end());

  const Sweeper sweeper;
  std::list<Probe> probes;
  std::vector<Process*> processes;
  for (const Layout::Host& host : layout.hosts) {
    if (host.is_local) continue;
    Layout alone = layout;
    alone.hosts = {host};
    alone.hosts.front().num_ranks = 1;
    alone.hosts.front().num_allocated_gpus = 0;
    ASSIGN_OR_RETURN(Process process, StartRanks(StartCommand(alone, options, program)));
    processes.push_back(&probes.emplace_back(host.name, std::move(process)).process());
  }
  while (!std::ranges::all_of(processes, &Process::ended) && SteadyNow() < deadline) {
    if (Process::Await(processes, deadline, interrupt_fd))
      return absl::CancelledError("interrupted");
    for (Probe& probe : probes) probe.Read();
  }

  absl::Status first;
  std::vector<std::string> others;
  for (Probe& probe : probes) {
    const absl::Status verdict = probe.Verdict(options);
    if (!verdict.ok() && !first.ok()) others.push_back(probe.host());
    first.Update(verdict);
  }
  if (others.empty()) return first;
  return {first.code(),
          absl::StrCat(first.message(), ". Also failed: ", absl::StrJoin(others, ", "))};
}

absl::Status CheckTemporaryFolder() {
  for (const char* name : {"OMPI_MCA_orte_tmpdir_base", "TMPDIR", "TEMP", "TMP"}) {
    const char* folder = std::getenv(name);
    if (folder == nullptr) continue;
    std::error_code error;
    if (*folder != '\0') std::filesystem::create_directories(folder, error);  // As Open MPI would.
    if (*folder == '\0' || (!error && access(folder, W_OK | X_OK) == 0)) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "Open MPI cannot write in ", folder, ": ", error ? error.message() : std::strerror(errno),
        "; set ", name, " to a folder of yours"));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
