#pragma once

#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/sampling.h"

namespace lockstep {

// Scores or samples one row. `history` is the sequence up to and including that row's token.
// `scratch` is twice as long as `logits`.
ReadoutResult ReadLogits(const CpuKernels& kernels, const Readout& readout,
                         std::span<const LogitBias> biases, std::span<const TokenId> history,
                         std::span<const float> logits, std::span<float> scratch);

}  // namespace lockstep
