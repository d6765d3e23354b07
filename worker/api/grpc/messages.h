// Between the messages of generate.proto and the types of the request path.
#pragma once

#include <cstdint>
#include <span>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "lockstep/v1/generate.pb.h"
#include "worker/api/generation.h"
#include "worker/api/prompt.h"
#include "worker/api/queue_budget.h"
#include "worker/api/reply.h"
#include "worker/api/served_model.h"
#include "worker/api/transcriber.h"
#include "worker/engine/engine.h"

namespace lockstep {

// The most memory that parsing `bytes` as a `type`, and reading it with the functions below, can
// take. Two bytes on the wire can stand for a hundred.
int64_t ParsedBytes(const google::protobuf::Descriptor& type, absl::string_view bytes);

// Charges for `message` first.
absl::Status Parse(std::string bytes, google::protobuf::Message& message, Charge& charge);

absl::Cord Serialize(const google::protobuf::Message& message);

// Takes the text out of `request`. kInvalidArgument unless it has exactly one input.
absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::GenerateRequest& request,
                                  const MemoryCheck& check);
absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::TokenizeRequest& request,
                                  const MemoryCheck& check);

GenerationOptions ReadOptions(const v1::SamplingParams& sampling);

// Makes the GenerateResponses of one call. Logprobs are serialized as they come, since as objects
// they take five times the room; messages that are joined end to end read as one.
class GrpcReply final : public Reply {
 public:
  GrpcReply(std::span<const TokenId> prompt, bool with_logprobs);

  // The most that logprobs can add to the first response to `request`, which is valid.
  int64_t MaxLogprobsBytes(const Request& request, const RequestLimits& limits, bool streams) const;

  void Begin(RequestId id) override { id_ = id; }
  void AddPromptScore(int choice, const ScoredToken& token) override;
  void Add(int choice, const AnswerChunk& chunk) override;
  absl::Cord Take(bool is_last) override;
  Size draft_size() const override;

 private:
  const bool with_logprobs_;
  RequestId id_ = 0;
  absl::Cord logprobs_;
  v1::GenerateResponse rest_;
};

v1::GetStatusResponse DescribeServer(const ServedModel& model, const Engine& engine,
                                     const EngineLoad& load);

}  // namespace lockstep
