#include "worker/cluster/cgroup.h"

#include <fstream>
#include <string>

#include <absl/strings/str_split.h>

namespace lockstep {

namespace fs = std::filesystem;

std::vector<fs::path> CgroupFolders() {
  std::vector<fs::path> folders;
  std::ifstream list("/proc/self/cgroup");
  for (std::string line; std::getline(list, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    fs::path folder = fs::path("/sys/fs/cgroup") / fields.at(1);
    folders.push_back(folder);
    for (const fs::path& part : fs::path(fields.at(2)).relative_path()) {
      folders.push_back(folder /= part);
    }
  }
  return folders;
}

}  // namespace lockstep
