#include "worker/cluster/mpirun.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

namespace lockstep {

namespace {

namespace fs = std::filesystem;

// Empty unless it is mpirun's. Open MPI 4 keeps a folder for each job inside one for the user.
fs::path SessionFolder() {
  const auto is_open_mpis = [](const fs::path& path) {
    return path.filename().string().starts_with("ompi.");
  };
  if (const char* folder = std::getenv("OMPI_MCA_orte_jobfam_session_dir")) {
    return is_open_mpis(fs::path(folder).parent_path()) ? folder : "";
  }
  const char* folder = std::getenv("PMIX_SERVER_TMPDIR");
  return std::getenv("PRTE_LAUNCHED") && folder && is_open_mpis(folder) ? folder : "";
}

}  // namespace

void RemoveSessionFolder() {
  const fs::path folder = SessionFolder();
  if (folder.empty()) return;
  // Other ranks and the daemon are removing it too, and remove_all stops at a file that is gone.
  constexpr int kMaxTries = 10;
  for (int i = 0; i < kMaxTries; ++i) {
    std::error_code error;
    remove_all(folder, error);
    if (!error) return;
  }
}

void DismissMpirun() {
  const pid_t parent = getppid();
  std::string name;
  std::ifstream(absl::StrCat("/proc/", parent, "/comm")) >> name;
  if (!std::set<std::string>{"mpirun", "mpiexec", "orted", "prterun", "prted"}.contains(name))
    return;
  kill(parent, SIGTERM);
  absl::SleepFor(absl::Milliseconds(100));
  kill(parent, SIGTERM);  // For mpirun, only the second means that it is not to wait.
}

}  // namespace lockstep
