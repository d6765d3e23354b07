// What `lockstep status` prints. Each text ends in a newline.
#pragma once

#include <string>

#include "lockstep/v1/generate.pb.h"

namespace lockstep {

std::string StatusJson(const v1::GetStatusResponse& status);
std::string StatusTable(const v1::GetStatusResponse& status);

}  // namespace lockstep
