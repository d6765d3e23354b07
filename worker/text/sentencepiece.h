#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "worker/text/tokenizer_config.h"
#include "worker/text/tokenizer_spec.h"

namespace lockstep {

// Reads a SentencePiece model of the BPE kind, which then splits text as SentencePiece does. An
// error names the file: kUnimplemented for another kind of model, kInvalidArgument for damage.
absl::StatusOr<TokenizerSpec> ReadSentencePiece(const std::filesystem::path& path,
                                                TokenizerConfig config);

}  // namespace lockstep
