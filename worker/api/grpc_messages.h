// Between the messages of generate.proto and the types of the request path.
#pragma once

#include <absl/status/statusor.h>

#include "lockstep/v1/generate.pb.h"
#include "worker/api/generation.h"
#include "worker/api/prompt.h"
#include "worker/api/served_model.h"
#include "worker/api/transcriber.h"
#include "worker/engine/engine.h"

namespace lockstep {

// kInvalidArgument unless the request has exactly one input.
absl::StatusOr<Prompt> ReadPrompt(const v1::GenerateRequest& request);
absl::StatusOr<Prompt> ReadPrompt(const v1::TokenizeRequest& request);

GenerationOptions ReadOptions(const v1::SamplingParams& sampling);

void WriteScoredToken(const ScoredToken& token, v1::ScoredToken& out);

void AppendChunk(const Chunk& chunk, bool with_logprobs, v1::GenerateResponse& out);

v1::GetStatusResponse DescribeServer(const ServedModel& model, const Engine& engine);

}  // namespace lockstep
