#pragma once

#include <vector>

#include "kernels/cpu/kernels.h"

namespace lockstep {

// Those that this CPU can run, then those for bf16 dot products and for AMX with the instructions
// emulated, so that their packing and indexing are tested on every machine.
std::vector<const CpuKernels*> KernelsToTest();

}  // namespace lockstep
