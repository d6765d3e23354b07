#pragma once

#include <vector>

#include "worker/api/http/route.h"
#include "worker/api/service.h"

namespace lockstep {

// Every route of the HTTP API.
std::vector<HttpRoute> HttpRoutes(Service& service);

}  // namespace lockstep
