// Between the messages of generate.proto and the types of the request path.
#pragma once

#include <cstdint>
#include <span>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "lockstep/v1/generate.pb.h"
#include "worker/api/generation.h"
#include "worker/api/prompt.h"
#include "worker/api/served_model.h"
#include "worker/api/transcriber.h"
#include "worker/engine/engine.h"

namespace lockstep {

// The most memory that parsing `bytes` as a `type`, and reading it with the functions below, can
// take. Two bytes on the wire can stand for a hundred.
int64_t ParsedBytes(const google::protobuf::Descriptor& type, absl::string_view bytes);

// Takes the text out of `request`. kInvalidArgument unless it has exactly one input.
absl::StatusOr<Prompt> TakePrompt(v1::GenerateRequest& request);
absl::StatusOr<Prompt> TakePrompt(v1::TokenizeRequest& request);

GenerationOptions ReadOptions(const v1::SamplingParams& sampling);

// Makes the GenerateResponses of one call. Logprobs are serialized as they come, since as objects
// they take five times the room; messages that are joined end to end read as one.
class ResponseBuilder {
 public:
  ResponseBuilder(std::span<const TokenId> prompt, bool with_logprobs);

  // The most that logprobs can add to the first response to `request`, which is valid.
  int64_t MaxLogprobsBytes(const Request& request, const RequestLimits& limits, bool streams) const;

  void AddPromptLogprob(const ScoredToken& token);
  void Add(const Chunk& chunk);

  // The memory of what has been added since the last Take.
  int64_t bytes() const;

  absl::Cord Take(RequestId id);

 private:
  const bool with_logprobs_;
  absl::Cord logprobs_;
  v1::GenerateResponse rest_;
};

v1::GetStatusResponse DescribeServer(const ServedModel& model, const Engine& engine);

}  // namespace lockstep
