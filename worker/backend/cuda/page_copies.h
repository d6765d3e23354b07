#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include <absl/status/status.h>

#include "worker/plan/step_plan.h"

namespace lockstep::cuda {

struct PageAreas {
  std::byte* cache;
  std::byte* swap;  // Pinned, so that the host does not wait for the copies.
  int64_t page_bytes;
};

// Queues the copies in order, with one call for each run of adjacent pages.
absl::Status CopyPages(std::span<const PageCopy> copies, const PageAreas& areas,
                       cudaStream_t stream);

}  // namespace lockstep::cuda
