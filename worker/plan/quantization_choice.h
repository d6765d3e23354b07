// What --quantization, --quantize and --head-quantization ask of a model.
#pragma once

#include <span>
#include <string>

#include <absl/status/statusor.h>

#include "kernels/quantization.h"
#include "worker/checkpoint/model_config.h"
#include "worker/plan/options.h"

namespace lockstep {

// vLLM's words, and ours for the formats that it lacks.
std::span<const QuantizationWord> QuantizationWords();

// Among them: fp8, with inputs in FP8 too on a GPU that can multiply those.
inline constexpr char kFp8InputsWord[] = "fp8_w8a8";
bool AsksForFp8Inputs(const EngineOptions& options);

// text-generation-inference's.
std::span<const QuantizationWord> QuantizeWords();

// Ours alone, the most faithful first.
std::span<const QuantizationWord> OnLoadWords();

// `config` with the formats that its matrices will have once loaded.
absl::StatusOr<ModelConfig> ChooseFormats(ModelConfig config, const EngineOptions& options);

// "int4 in groups of 32 with zero points; the output head in int8 by row", or empty for floats.
std::string DescribeFormats(const ModelConfig& config);

}  // namespace lockstep
