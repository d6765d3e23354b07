// Every rank works out the whole job's plan for itself, so ranks that differ would hang, or worse,
// answer. These checks are collective, and say what differs from rank 0, and on which host.
#pragma once

#include <filesystem>

#include <absl/status/status.h>

#include "worker/cluster/world.h"
#include "worker/flags/launch.h"

namespace lockstep {

// Before any other exchange, whose form may depend on it.
absl::Status CheckSameVersion(World& world);

// Leaves out what only rank 0 uses, and what may differ by host, such as paths and --threads.
absl::Status CheckSameOptions(World& world, const Launch& launch);

// The config, and each tensor's name, type, shape and a few bytes from its middle.
absl::Status CheckSameModel(World& world, const std::filesystem::path& folder, LoadFormat format);

}  // namespace lockstep
