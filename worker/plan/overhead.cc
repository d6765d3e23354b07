#include "worker/plan/overhead.h"

#include "worker/plan/job_plan.h"

namespace lockstep {

// On a GPU: the context, cuBLASLt's kernels, graphs, and NCCL's buffers. These are estimates from
// published reports, on the safe side.
int64_t OverheadBytes(const JobPlan& job, int /*rank*/) {
  if (job.device != Device::kCuda) return 0;
  return int64_t{job.ranks.size() == 1 ? 1024 : 2560} << 20;
}

RequestCaps CapsFor(const JobPlan& /*job*/) { return {256 << 20, 256 << 20}; }

}  // namespace lockstep
