#pragma once

#include <memory_resource>

namespace lockstep {

// For tables of a few megabytes that are read at random, where misses of the TLB would otherwise
// cost as much as those of the cache. What does not fill a huge page takes ordinary ones.
std::pmr::memory_resource* HugePageMemory();

}  // namespace lockstep
