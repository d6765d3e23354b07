#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "worker/text/tokenizer_spec.h"

namespace lockstep {

// Reads a tokenizer.json. An error names the file and the field: kUnimplemented for a component
// that we lack, kInvalidArgument for a damaged file. `truncation` and `padding` are ignored.
absl::StatusOr<TokenizerSpec> ReadTokenizerJson(const std::filesystem::path& path);

// Reads a vocab.json, which is the `model.vocab` of a tokenizer.json alone.
absl::StatusOr<Vocabulary> ReadVocabJson(const std::filesystem::path& path);

}  // namespace lockstep
