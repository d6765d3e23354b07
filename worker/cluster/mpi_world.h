#pragma once

#include <memory>

#include "worker/cluster/world.h"

namespace lockstep {

// Joins the job that mpirun or srun started; a process started by hand is a world of one. Call it
// first in main: it narrows CUDA_VISIBLE_DEVICES to this rank's entry, which must come before any
// use of CUDA, and ties the process's life to its parent's.
std::unique_ptr<World> JoinWorld();

}  // namespace lockstep
