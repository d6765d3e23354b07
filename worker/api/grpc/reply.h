#pragma once

#include <cstdint>
#include <span>

#include <absl/strings/cord.h>

#include "lockstep/v1/generate.pb.h"
#include "worker/api/reply.h"
#include "worker/api/transcriber.h"
#include "worker/scheduler/request.h"

namespace lockstep {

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

}  // namespace lockstep
