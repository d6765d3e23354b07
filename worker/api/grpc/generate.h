#pragma once

#include "worker/api/grpc/transport.h"
#include "worker/api/service.h"

namespace lockstep {

inline constexpr char kGenerateServiceName[] = "lockstep.v1.GenerateService";

RpcService GenerateService(Service& service);

}  // namespace lockstep
