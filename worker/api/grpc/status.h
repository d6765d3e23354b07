#pragma once

#include "lockstep/v1/generate.pb.h"
#include "worker/api/served_model.h"
#include "worker/engine/engine.h"

namespace lockstep {

v1::GetStatusResponse DescribeServer(const ServedModel& model, const Engine& engine,
                                     const EngineLoad& load);

}  // namespace lockstep
