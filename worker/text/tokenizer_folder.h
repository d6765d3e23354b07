// The three forms in which a model's folder holds its tokenizer, the preferred one first:
// tokenizer.json; vocab.json with merges.txt; SentencePiece's tokenizer.model.
#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "worker/text/tokenizer_spec.h"

namespace lockstep {

bool HasTokenizerFiles(const std::filesystem::path& folder);

// An error is kNotFound without any of the forms, kUnimplemented for a tokenizer that we cannot
// match, and kInvalidArgument for a damaged file.
absl::StatusOr<TokenizerSpec> ReadTokenizerFiles(const std::filesystem::path& folder);

}  // namespace lockstep
