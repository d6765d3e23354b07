#include "launcher/cluster/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "worker/base/clock.h"

namespace lockstep {
namespace {

// A process usually ends just after its output does. But its children may keep that open.
constexpr absl::Duration kExitCheckWhileOpen = absl::Milliseconds(250);
constexpr absl::Duration kExitCheckOnceClosed = absl::Milliseconds(2);

std::string ShellWord(const std::string& word) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("%+,-./:=@_", c);
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", R"('\'')"}}), "'");
}

std::vector<std::string> EnvironmentOf(const Invocation& invocation) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!invocation.variables.contains(name)) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : invocation.variables) {
    if (value) entries.push_back(absl::StrCat(name, "=", *value));
  }
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

// Sends errno down `failure` if the program cannot be started.
[[noreturn]] void ExecInChild(char* const* argv, char* const* envp, pid_t parent, bool is_rank,
                              std::array<int, 4> first_fds, int failure) {
  // A group of its own, so that Ctrl-C reaches only the launcher, which ends the job in good order.
  setpgid(0, 0);
  // Slurm and systemd send SIGTERM to every process, and mpirun would not wait for the job to
  // drain.
  sigset_t blocked;
  sigemptyset(&blocked);
  if (!is_rank) sigaddset(&blocked, SIGTERM);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
  std::signal(Process::kEnd, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, is_rank ? SIGKILL : Process::kEnd);
  for (int fd = 0; fd < std::ssize(first_fds); ++fd) dup2(first_fds[fd], fd);
  if (getppid() == parent) execvpe(argv[0], argv, envp);
  const int error = errno;
  std::ignore = write(failure, &error, sizeof(error));
  _exit(1);
}

std::vector<pid_t> Children() {
  std::ifstream list("/proc/thread-self/children");
  return {std::istream_iterator<pid_t>(list), {}};
}

}  // namespace

std::string Invocation::ShellText() const {
  std::vector<std::string> all;
  for (const auto& [name, value] : variables) {
    if (!value) all.insert(all.end(), {"-u", name});
  }
  for (const auto& [name, value] : variables) {
    if (value) all.push_back(absl::StrCat(name, "=", *value));
  }
  if (!all.empty()) all.insert(all.begin(), "env");
  all.insert(all.end(), words.begin(), words.end());
  std::ranges::transform(all, all.begin(), ShellWord);
  if (!file.empty()) {  // A here-string may be a pipe, and mpirun reads its hostfile twice.
    all.push_back(absl::StrCat(R"sh(3<"$(f=$(mktemp) && printf %b )sh",
                               ShellWord(absl::CEscape(file)), R"sh( >"$f" && echo "$f")")sh"));
  }
  return absl::StrJoin(all, " ");
}

absl::StatusOr<Process> Process::Start(const Invocation& invocation) {
  std::vector<std::string> words = invocation.words;
  std::vector<std::string> environment = EnvironmentOf(invocation);
  const std::vector<char*> argv = Pointers(words);
  const std::vector<char*> envp = Pointers(environment);
  std::signal(SIGCHLD, SIG_DFL);  // If our parent ignored it, exit codes would be thrown away.

  Process process;
  Pipe output;
  Pipe errors;
  Pipe failure;
  const UniqueFd file(invocation.file.empty() ? -1 : memfd_create("file", MFD_CLOEXEC));
  if (!WriteAll(file.get(), invocation.file)) return FileError("write", Invocation::kFilePath);
  const pid_t parent = getpid();
  process.pid_ = fork();
  if (process.pid_ < 0) return absl::ErrnoToStatus(errno, "cannot start " + words.front());
  if (process.pid_ == 0) {
    ExecInChild(
        argv.data(), envp.data(), parent, invocation.is_rank,
        {process.input_.read_end.get(), output.write_end.get(), errors.write_end.get(), file.get()},
        failure.write_end.get());
  }
  failure.write_end = UniqueFd();
  if (int error = 0; TEMP_FAILURE_RETRY(read(failure.read_end.get(), &error, sizeof(error))) > 0) {
    waitpid(process.pid_, nullptr, 0);
    return absl::FailedPreconditionError(
        absl::StrCat("cannot start ", words.front(), ": ", std::strerror(error)));
  }
  // What a rank has logged comes before what it then reports.
  for (Pipe* pipe : {&errors, &output}) {
    fcntl(pipe->read_end.get(), F_SETFL, O_NONBLOCK);
    process.streams_.push_back({std::move(pipe->read_end), pipe == &errors});
  }
  return process;
}

bool Process::Await(std::span<Process* const> processes, absl::Time deadline, int fd) {
  absl::Duration wait =
      std::clamp(deadline - SteadyNow(), absl::ZeroDuration(), kExitCheckWhileOpen);
  std::vector<pollfd> inputs = {{fd, POLLIN}};
  for (const Process* process : processes) {
    if (process->ended()) continue;
    const size_t num_before = inputs.size();
    for (const Stream& stream : process->streams_) {
      if (stream.fd) inputs.push_back({stream.fd.get(), POLLIN});
    }
    if (inputs.size() == num_before) wait = std::min(wait, kExitCheckOnceClosed);
  }
  const timespec timeout = absl::ToTimespec(wait);
  return ppoll(inputs.data(), inputs.size(), &timeout, nullptr) > 0 && inputs.front().revents != 0;
}

void Process::Stream::Read(std::vector<Line>& lines) {
  if (!fd) return;
  std::string buffer(fcntl(fd.get(), F_GETPIPE_SZ), '\0');  // So that one read empties the pipe.
  const ssize_t size = read(fd.get(), buffer.data(), buffer.size());
  if (size == 0) fd = UniqueFd();
  buffer.resize(std::max<ssize_t>(size, 0));
  for (const char c : buffer) {
    if (c == '\n') {
      lines.push_back({std::exchange(partial_line, ""), is_error});
    } else {
      partial_line += c;
    }
  }
}

std::vector<Process::Line> Process::Read() {
  std::vector<Line> lines;
  if (ended()) return lines;
  if (int status = 0; waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
  for (Stream& stream : streams_) {
    stream.Read(lines);
    if (ended() && !stream.partial_line.empty()) {
      lines.push_back({stream.partial_line, stream.is_error});
    }
  }
  return lines;
}

std::string Process::HowItEnded() const {
  const int status = status_.value();
  return WIFEXITED(status) ? absl::StrCat("exited with code ", WEXITSTATUS(status))
                           : absl::StrCat("was killed by signal ", WTERMSIG(status));
}

void Process::Signal(int signal) const {
  if (!ended()) kill(pid_, signal);
}

Sweeper::Sweeper() : earlier_children_(Children()) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // Orphans become our children.
}

Sweeper::~Sweeper() {
  // One in another session means to stay, as the master of ssh's shared connections does.
  const auto is_spared = [&](pid_t child) {
    return std::ranges::count(earlier_children_, child) > 0 || getsid(child) != getsid(0);
  };
  for (;;) {
    std::vector<pid_t> left = Children();
    std::erase_if(left, is_spared);
    if (left.empty()) return;
    for (const pid_t child : left) kill(child, SIGKILL);
    for (const pid_t child : left) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  }
}

std::string OutputOf(std::vector<std::string> words, absl::Duration timeout) {
  const Sweeper sweeper;
  absl::StatusOr<Process> process = Process::Start({std::move(words)});
  if (!process.ok()) return "";
  std::string output;
  const absl::Time deadline = SteadyNow() + timeout;
  while (!process->ended() && SteadyNow() < deadline) {
    Process::Await(std::array{&*process}, deadline);
    for (const Process::Line& line : process->Read()) absl::StrAppend(&output, line.text, "\n");
  }
  return process->succeeded() ? output : "";
}

}  // namespace lockstep
