#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "worker/flags/job_options.h"

namespace lockstep {

// The folder with the files that a job needs. Checks the small files first, so that a job that
// cannot run is refused before its weights are downloaded.
absl::StatusOr<std::filesystem::path> FetchModel(const JobOptions& options, int num_ranks);

// The folder of --tokenizer and --tokenizer-revision. Empty if the model's own tokenizer will do.
absl::StatusOr<std::filesystem::path> FetchTokenizer(const JobOptions& options);

}  // namespace lockstep
