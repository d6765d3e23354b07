#pragma once

#include <filesystem>
#include <vector>

namespace lockstep {

// This process's cgroup and its ancestors: a limit may be set on any of them.
std::vector<std::filesystem::path> CgroupFolders();

}  // namespace lockstep
