#pragma once

#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/family.h"
#include "worker/checkpoint/model_config.h"

namespace lockstep {

inline constexpr int kMaxPositions = 1 << 30;

// Sets the model's `rope`, `max_positions` and `position_offset`, given its `head_dim`. Errors go
// to `config`.
void ReadPositions(const ConfigReader& config, const Family& family, ModelConfig& model);

}  // namespace lockstep
