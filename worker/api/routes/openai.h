// OpenAI's API, with vLLM's additions. The two routes run on the pool.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "worker/api/generation.h"
#include "worker/api/http/route.h"
#include "worker/api/reply.h"
#include "worker/api/routes/body.h"

namespace lockstep {

// `id` is the request's, without a prefix.
absl::StatusOr<Query> Complete(const Intake& intake, const Body& body, const std::string& id,
                               const MemoryCheck& check);
absl::StatusOr<Query> Chat(const Intake& intake, const Body& body, const std::string& id,
                           const MemoryCheck& check);

HttpError OpenAiError(const absl::Status& error, int usual_status);

// kNotFound, unless `name` is one of the model's, or one that clients send when they have none.
absl::Status CheckModelName(const ServedModel& model, absl::string_view name);

// The fields that completions and chats have in common.
GenerationOptions ReadSharedOptions(const Body& body);

}  // namespace lockstep
