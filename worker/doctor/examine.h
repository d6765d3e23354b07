// A worker's part in `lockstep doctor`.
#pragma once

#include <filesystem>

#include "worker/cluster/world.h"
#include "worker/plan/options.h"

namespace lockstep {

// Takes its device and its cores as a serving rank would, tries the all-reduce, and writes its
// facts to stdout. `model_folder` may be empty. Collective; but after a false, other ranks may be
// stuck, and the process must exit at once.
[[nodiscard]] bool Examine(World& world, const EngineOptions& options,
                           const std::filesystem::path& model_folder);

}  // namespace lockstep
