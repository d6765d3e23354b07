#include "worker/cluster/mpirun.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

namespace lockstep {

void RemoveSessionFolder() {
  const std::filesystem::path folder(
      std::string(absl::NullSafeStringView(std::getenv("OMPI_MCA_orte_jobfam_session_dir"))));
  if (!folder.parent_path().filename().string().starts_with("ompi.")) return;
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
  if (name != "mpirun" && name != "mpiexec" && name != "orted") return;
  kill(parent, SIGTERM);
  absl::SleepFor(absl::Milliseconds(100));
  kill(parent, SIGTERM);  // For mpirun, only the second means that it is not to wait.
}

}  // namespace lockstep
