#pragma once

#include <functional>

#include "worker/cluster/world.h"

namespace lockstep {

// Runs `body` once for each rank of a world whose ranks are threads, and waits for them all.
void RunRanks(int num_ranks, const std::function<void(World&)>& body);

}  // namespace lockstep
