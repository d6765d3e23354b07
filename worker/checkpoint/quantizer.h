// Quantizing float weights as they are read: to the nearest code, with no calibration.
#pragma once

#include <memory>
#include <span>

#include "kernels/quantization.h"
#include "worker/checkpoint/checkpoint.h"

namespace lockstep {

// One group's scale and zero point.
struct GroupScale {
  float scale;
  uint8_t zero;
};

GroupScale QuantizeGroup(const Quantization& format, std::span<const float> weights,
                         uint8_t* codes);

// Shows `stored` with the formats of `config`, which differ only where it holds floats. Whole
// groups are quantized however a slice cuts them, so no value depends on the number of ranks.
std::unique_ptr<Checkpoint> QuantizeOnLoad(std::unique_ptr<Checkpoint> stored,
                                           const ModelConfig& config);

}  // namespace lockstep
