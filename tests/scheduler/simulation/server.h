// The real Scheduler and KvSizer in the coordinator's loop, between fake clients and fake ranks.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>

namespace lockstep::simulation {

// How often each event of interest has happened, by name.
using Tally = std::map<std::string_view, int64_t>;

// Serves the seed's clients, and rests until the cache is at its floor. Any broken promise fails a
// CHECK, and an exception ends the process too.
void Simulate(uint64_t seed, Tally& tally) noexcept;

}  // namespace lockstep::simulation
