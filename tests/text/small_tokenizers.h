#pragma once

#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/text/tokenizer.h"

namespace lockstep {

// A tokenizer.json to edit. The strings are JSON, but for the tokens, which are plain.
struct TokenizerFile {
  // Adds the merge, and its result if that is new.
  void AddMerge(const std::string& left, const std::string& right);

  std::string Json() const;
  absl::StatusOr<std::unique_ptr<Tokenizer>> Load() const;

  std::vector<std::string> tokens;  // By id.
  std::vector<std::pair<std::string, std::string>> merges;
  std::string model_options = R"("type": "BPE")";
  std::string added_tokens = "[]";
  std::string normalizer = "null";
  std::string pre_tokenizer = "null";
  std::string post_processor = "null";
  std::string decoder = R"({"type": "Fuse"})";
};

// In both, a byte's id is its value, "<s>" is special and "<think>" is merely added.
TokenizerFile ByteLevelFile();     // In the form of GPT-2, with "Ġthe" and "STOP".
TokenizerFile ByteFallbackFile();  // In the form of Llama 2, with "▁the".

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadJson(absl::string_view json);

// Up to `max_pieces` of `pieces`, joined.
std::string RandomText(std::mt19937& random, const std::vector<std::string>& pieces,
                       int max_pieces);

}  // namespace lockstep
