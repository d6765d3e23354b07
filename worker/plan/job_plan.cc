#include "worker/plan/job_plan.h"

#include <algorithm>

namespace lockstep {

int64_t JobPlan::KvBytes(int rank, int num_pages) const {
  return RoundUp(num_pages * ranks[rank].page_bytes,
                 int64_t{device == Device::kCuda ? 2 << 20 : 1});
}

int64_t JobPlan::WidestPageBytes() const {
  return std::ranges::max(ranks, {}, &RankPlan::page_bytes).page_bytes;
}

KvCapacity JobPlan::kv_capacity() const {
  const int64_t request_pages = kv.PagesFor(limits.max_model_len);
  const int64_t request_blocks = CeilDiv(limits.max_model_len, kBlockTokens);
  const int64_t num_blocks = pool.ceiling_pages * request_blocks / request_pages;
  return {num_blocks, num_blocks * kBlockTokens,
          pool.ceiling_pages / static_cast<double>(request_pages)};
}

int JobPlan::LogitsWidth() const {
  int width = 0;
  for (const RankPlan& rank : ranks) width = std::max(width, rank.shard.vocab.size());
  return RoundUp(width, 64);
}

}  // namespace lockstep
