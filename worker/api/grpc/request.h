// From the requests of generate.proto to the types of the request path.
#pragma once

#include <absl/status/statusor.h>

#include "lockstep/v1/generate.pb.h"
#include "worker/api/generation.h"
#include "worker/api/prompt.h"
#include "worker/api/served_model.h"

namespace lockstep {

// Takes the text out of `request`. kInvalidArgument unless it has exactly one input.
absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::GenerateRequest& request,
                                  const MemoryCheck& check);
absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::TokenizeRequest& request,
                                  const MemoryCheck& check);

GenerationOptions ReadOptions(const v1::SamplingParams& sampling);

}  // namespace lockstep
