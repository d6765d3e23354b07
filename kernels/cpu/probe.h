#pragma once

#include <vector>

#include "kernels/cpu/kernels.h"

namespace lockstep {

// The outputs of every kernel, in every format and tile size, on small fixed inputs. Two correct
// sets of kernels differ only by fp32 rounding.
std::vector<float> ProbeKernels(const CpuKernels& kernels);

}  // namespace lockstep
