#pragma once

#include <cstdint>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <google/protobuf/message.h>

#include "worker/api/queue_budget.h"

namespace lockstep {

// The most memory that parsing `bytes` as a `type`, and reading it with the functions of request.h,
// can take. Two bytes on the wire can stand for a hundred.
int64_t ParsedBytes(const google::protobuf::Descriptor& type, absl::string_view bytes);

// Charges for `message` first.
absl::Status Parse(std::string bytes, google::protobuf::Message& message, Charge& charge);

absl::Cord Serialize(const google::protobuf::Message& message);

}  // namespace lockstep
