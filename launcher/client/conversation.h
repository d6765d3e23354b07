// Asking a server for answers, and streaming them to stdout.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "launcher/client/server_access.h"

namespace lockstep {

// What is unset is left to the server.
struct SamplingFlags {
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

struct ChatOptions {
  std::optional<std::string> system;
  SamplingFlags sampling;
};

struct GenerateOptions {
  std::string prompt;  // A user's turn, unless `raw`.
  bool raw = false;
  bool json = false;
  ChatOptions chat;
};

// Finds the mistakes that need no server to find. Generate starts with this.
absl::Status CheckGenerateOptions(const GenerateOptions& options);

// One answer from a server.
absl::Status Generate(const ServerAccess& access, const GenerateOptions& options);

// A turn for each line of stdin, up to its end. A turn that is refused is reported on stderr and
// forgotten, and the conversation goes on.
absl::Status Chat(const ServerAccess& access, const ChatOptions& options);

}  // namespace lockstep
