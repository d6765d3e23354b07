// The API of text-generation-inference.
#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "worker/api/http/route.h"
#include "worker/api/reply.h"
#include "worker/api/routes/body.h"
#include "worker/api/routes/json_writer.h"
#include "worker/api/service.h"

namespace lockstep {

enum class TgiRoute : uint8_t {
  kGenerate,
  kGenerateStream,
  kRoot,  // The body says whether to stream. If not, the answer comes in a list of one.
};

// Runs on the pool.
absl::StatusOr<Query> TgiGenerate(TgiRoute route, const Intake& intake, const Body& body,
                                  const MemoryCheck& check);

JsonObject TgiInfo(const Service& service);

HttpError TgiError(const absl::Status& error, int usual_status);

}  // namespace lockstep
