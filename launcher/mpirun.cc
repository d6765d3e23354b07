#include "launcher/mpirun.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

#include <glog/logging.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr char kWorker[] = "lockstep-worker";

// Sends errno down `failure` if the program cannot be started.
[[noreturn]] void ExecInChild(char* const* argv, pid_t parent, int input, int output, int failure) {
  // A group of its own, so that Ctrl-C reaches only the launcher, which ends the job in good order.
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() == parent && dup2(input, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0) {
    execvp(argv[0], argv);
  }
  const int error = errno;
  std::ignore = write(failure, &error, sizeof(error));
  _exit(1);
}

}  // namespace

absl::StatusOr<Mpirun> Mpirun::Start(int num_ranks,
                                     const std::vector<std::string>& worker_arguments) {
  const std::filesystem::path worker =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(kWorker);
  if (access(worker.c_str(), X_OK) != 0) {
    return absl::FailedPreconditionError(
        absl::StrCat(worker.string(), " is missing; it must stand beside lockstep"));
  }
  // Ranks divide the cores themselves; left alone, mpirun would pin each to a single one.
  std::vector<std::string> words = {"mpirun",
                                    "--allow-run-as-root",
                                    "--oversubscribe",
                                    "--bind-to",
                                    "none",
                                    "-np",
                                    absl::StrCat(num_ranks),
                                    worker};
  words.insert(words.end(), worker_arguments.begin(), worker_arguments.end());
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  // MPI carries only small messages for us, and probing for fabrics doubles its start-up time.
  setenv("OMPI_MCA_pml", "ob1", /*overwrite=*/0);
  // The ranks share a host. With TCP among these, each would listen on all of its addresses.
  setenv("OMPI_MCA_btl", "self,vader", /*overwrite=*/0);
  // By default it keeps the job's description in files, and hangs if the disk is too full for them.
  setenv("PMIX_MCA_gds", "hash", /*overwrite=*/0);
  // Should mpirun die first, its ranks become our children, and Reap can wait for them.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::signal(SIGCHLD, SIG_DFL);  // If our parent ignored it, exit codes would be thrown away.

  Pipe input;
  Pipe output;
  Pipe failure;
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "cannot start mpirun");
  if (pid == 0) {
    ExecInChild(argv.data(), parent, input.read_end.get(), output.write_end.get(),
                failure.write_end.get());
  }
  failure.write_end = UniqueFd();
  if (int error = 0; TEMP_FAILURE_RETRY(read(failure.read_end.get(), &error, sizeof(error))) > 0) {
    waitpid(pid, nullptr, 0);
    return absl::FailedPreconditionError(absl::StrCat("cannot start mpirun: ", std::strerror(error),
                                                      "; install Open MPI or load its module"));
  }
  return Mpirun{pid, std::move(input), std::move(output.read_end)};
}

bool Mpirun::Reap() const {
  int status = 0;
  PCHECK(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid);
  // Each rank has asked the kernel to kill it when mpirun dies, so this is brief. Not every child
  // is a rank: a shell leaves us one for `2> >(tee log)`, and that one waits for us.
  std::ifstream list("/proc/thread-self/children");
  for (const pid_t child : std::vector(std::istream_iterator<pid_t>(list), {})) {
    std::string name;
    std::ifstream(absl::StrCat("/proc/", child, "/comm")) >> name;
    if (name == kWorker) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace lockstep
