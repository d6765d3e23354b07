#pragma once

#include <algorithm>

#include "kernels/types.h"

namespace lockstep {

// The size of a job's KV cache, in pages, of which every rank has the same number. It only takes
// the sizes on a ladder: the floor, then one rung at a time, up to the ceiling.
struct KvPool {
  int floor_pages = 0;
  int ceiling_pages = 0;  // Enough for one sequence of max_model_len.
  int rung_pages = 1;
  int swap_pages = 0;  // In host memory.

  // The least size that holds `num_pages`, or else the ceiling.
  int SizeFor(int64_t num_pages) const {
    const int64_t above_floor = std::max<int64_t>(num_pages - floor_pages, 0);
    return static_cast<int>(
        std::min<int64_t>(floor_pages + RoundUp(above_floor, int64_t{rung_pages}), ceiling_pages));
  }
};

// The ceiling, in the units that users think in.
struct KvCapacity {
  int64_t num_blocks = 0;  // Of kBlockTokens positions, in every layer.
  int64_t num_tokens = 0;
  double num_full_requests = 0;  // Of max_model_len tokens; at least 1.
};

}  // namespace lockstep
