// What a user can choose about how rank 0 listens and answers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kernels/sampling.h"
#include "worker/plan/overhead.h"
#include "worker/text/chat/reply_format.h"

namespace lockstep {

struct ListenOptions {
  std::string host = "127.0.0.1";
  int grpc_port = 50051;  // 0 takes any free port.
  int http_port = 8000;
  bool http_port_may_move = false;  // To any that is free, if it is taken.

  std::vector<std::string> api_keys;         // Any one admits a client. None: no key is needed.
  std::string tls_certificate_file;          // PEM. With it, both protocols use TLS.
  std::string tls_key_file;                  // Empty: the key is in the certificate's file.
  std::vector<std::string> allowed_origins;  // Of web pages; "*" is any.

  int64_t max_request_bytes = kMaxRequestBytes;
};

// What is asked of each request, beyond what the engine needs.
struct RequestPolicy {
  std::optional<int> max_input_tokens;
  std::optional<int> max_concurrent_requests;  // Queued and running together.
  int max_logprobs = kMaxTopLogprobs;
  int max_stop_strings = 64;
  int max_prompts = 1024;  // In one request.
  // Requests without a seed draw theirs from this one, in order of arrival.
  std::optional<uint64_t> seed;
};

// What replaces a part of the model's folder, or a choice that is made from it.
struct ModelOverrides {
  std::vector<std::string> names;  // Answers carry the first.
  std::string chat_template;       // A file, or the template itself.
  std::string template_kwargs;     // A JSON object of defaults for the template's variables.
  std::optional<ToolFormat> tool_format;
  std::optional<ReasoningFormat> reasoning_format;

  std::filesystem::path tokenizer_folder;  // With its chat template. Empty: the model's.
  // Where the defaults for sampling come from: "auto" is the model, "vllm" is nowhere, and anything
  // else is a folder.
  std::string generation_config = "auto";
  std::string sampling_defaults;  // A JSON object that overrides some of them.
};

}  // namespace lockstep
