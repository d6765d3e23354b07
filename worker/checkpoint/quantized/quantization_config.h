#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/model_config.h"
#include "worker/checkpoint/quantized/method.h"

namespace lockstep {

// How a checkpoint says that it is quantized.
struct QuantizationConfig {
  ConfigReader config;
  std::string name;
  std::unique_ptr<Method> method;
};

// From config.json, or else from the file that AutoAWQ or AutoGPTQ once wrote beside it. None for
// a checkpoint of floats.
absl::StatusOr<std::optional<QuantizationConfig>> ReadQuantizationConfig(
    const std::filesystem::path& folder, const ConfigReader& top, const ModelConfig& model);

// Sets `quant_method` and `formats`.
absl::Status PredictFormats(const QuantizationConfig& quantization, ModelConfig& model);

// The first matrix of a layer that takes the input of `role` and passes `has_same_order`; or
// `role`.
Role FirstWithSameOrder(Role role, const std::function<bool(Role)>& has_same_order);

}  // namespace lockstep
