#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "worker/flags.h"

namespace lockstep {

// The folder with the files that a job needs. Checks the small files first, so that a job that
// cannot run is refused before its weights are downloaded.
absl::StatusOr<std::filesystem::path> FetchModel(const JobOptions& options, int num_ranks);

}  // namespace lockstep
