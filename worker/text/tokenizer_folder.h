// The three forms in which a model's folder holds its tokenizer, the preferred one first:
// tokenizer.json; vocab.json with merges.txt; SentencePiece's tokenizer.model.
#pragma once

#include <filesystem>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/text/tokenizer_spec.h"

namespace lockstep {

// The first file of the preferred form. Fails with kNotFound, and then calls the folder `name`.
absl::StatusOr<std::filesystem::path> FindTokenizerFile(const std::filesystem::path& folder,
                                                        absl::string_view name);

// An error is kNotFound without any of the forms, kUnimplemented for a tokenizer that we cannot
// match, and kInvalidArgument for a damaged file.
absl::StatusOr<TokenizerSpec> ReadTokenizerFiles(const std::filesystem::path& folder);

}  // namespace lockstep
