#pragma once

#include <absl/status/statusor.h>

#include "kernels/cpu/kernels.h"
#include "worker/cluster/world.h"
#include "worker/plan/options.h"

namespace lockstep {

// Runs every kernel of both on one small problem.
bool AgreesWithPortable(const CpuKernels& kernels);

// The fastest kernels that this CPU runs and that agree with the portable ones: no build machine
// can test every instruction set. LOCKSTEP_CPU_KERNELS names a set, and then no faster one runs.
absl::StatusOr<const CpuKernels*> ChooseCpuKernels(Precision precision);

// For --deterministic, since instruction sets round differently. Collective.
absl::Status CheckSameKernels(const CpuKernels& kernels, World& world);

}  // namespace lockstep
