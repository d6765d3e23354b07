// Child processes that do not outlive the launcher. All of this is for the main thread.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/base/file.h"

namespace lockstep {

struct Invocation {
  std::vector<std::string> words;  // Passed as they are, through no shell.
  // Changes to our environment; no value unsets a variable. They are shown, so none is a secret.
  std::map<std::string, std::optional<std::string>> variables;
  std::string file;      // If it is not empty, what can be read at kFilePath. It needs no disk.
  bool is_rank = false;  // Rather than a program that starts ranks, and passes signals on.

  static constexpr char kFilePath[] = "/dev/fd/3";

  // As a shell would take it.
  std::string ShellText() const;
};

class Process {
 public:
  struct Line {
    std::string text;  // Without its newline.
    bool is_error;     // From stderr.
  };

  // mpirun and srun end their ranks on this signal, which they also get if the launcher dies. A
  // rank is then killed, unless it has a LauncherHeartbeat.
  static constexpr int kEnd = SIGHUP;

  static absl::StatusOr<Process> Start(const Invocation& invocation);

  // Returns once one of `processes` may have news, or at the deadline, which is by SteadyNow; true
  // if `fd` can be read.
  static bool Await(std::span<Process* const> processes, absl::Time deadline, int fd = -1);

  // The lines that have come. Once it has ended, this has returned all of them. Never blocks.
  std::vector<Line> Read();

  bool ended() const { return status_.has_value(); }
  bool succeeded() const { return status_ == 0; }
  std::string HowItEnded() const;

  void Signal(int signal) const;
  int input() const { return input_.write_end.get(); }

 private:
  struct Stream {
    UniqueFd fd;  // Closed at its end.
    bool is_error;
    std::string partial_line;

    void Read(std::vector<Line>& lines);
  };

  pid_t pid_ = 0;
  Pipe input_;  // The read end stays open here too, so a write never raises SIGPIPE.
  std::vector<Stream> streams_;
  std::optional<int> status_;  // Of waitpid.
};

// At its end, kills and waits for what is left of the processes that were started in its lifetime,
// and of their descendants: the ranks of an mpirun that died first, an ssh that hangs.
class Sweeper {
 public:
  Sweeper();
  Sweeper(const Sweeper&) = delete;
  Sweeper& operator=(const Sweeper&) = delete;
  ~Sweeper();

 private:
  std::vector<pid_t> earlier_children_;  // A shell leaves us one for `2> >(tee log)`.
};

// Its stdout and stderr, or nothing if it cannot start, fails or takes too long.
std::string OutputOf(std::vector<std::string> words, absl::Duration timeout);

}  // namespace lockstep
