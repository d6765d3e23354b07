#include "worker/plan/overhead.h"

#include <algorithm>

#include "worker/plan/buffers.h"
#include "worker/plan/cpu_workspace.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/step_plan.h"

namespace lockstep {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

// Code and data of the program and its libraries, with gRPC's threads. An idle rank 0 measures
// 34 MiB on Debian 12, and a follower 30. gRPC 1.83 has 4 MiB more code than its 1.51.
constexpr int64_t kProgramBytes = (GRPC_MINOR_VERSION <= 51 ? 37 : 42) * kMiB;
constexpr int64_t kMpiBytesPerPeer = 256 * kKiB;
constexpr int64_t kStackBytes = 256 * kKiB;  // Mostly attention's queries and sums.

// Vocabularies of 32,000 to 152,000 tokens measure 110 to 125. Parsing one takes three times that,
// but it ends before the weights and the rows of logits, which are larger still, are allocated.
constexpr int64_t kTokenizerBytesPerToken = 128;

constexpr int64_t kSchedulerBytesPerPage = 160;
constexpr int64_t kSchedulerBytesPerBlock = 24;             // Of each running sequence.
constexpr int64_t kLookupBytesPerBlock = 5 * kBlockTokens;  // Likewise.

constexpr int64_t kLargestCapBytes = 1024 * kMiB;
constexpr int64_t kSmallReserveBytes = 24 * kMiB;

// While weights load, each thread stages a batch of rows as they are stored. Quantized ones come in
// larger batches, and quantizing reads a few whole rows, however the ranks cut them.
int64_t StagingBytes(const JobPlan& job, const RankPlan& rank) {
  const int num_rows =
      std::ranges::max(job.config.tensors, {}, &TensorSpec::rows_per_read).rows_per_read();
  const auto rows_bytes = [&](int width) {
    return 128 * kKiB + int64_t{sizeof(float)} * num_rows * width;
  };
  const int widest = std::ranges::max(BufferWidths(job.config, rank.shard));
  const int64_t floats = rank.num_threads * rows_bytes(widest);
  if (rank.weights.largest_quantized == 0) return floats;
  const int64_t batches =
      QuantizedStaging::kBytesPerWeight *
      std::min<int64_t>(rank.weights.largest_quantized, QuantizedStaging::kMostWeights);
  const int whole_width =
      std::max(job.config.Extent(Axis::kFfn), job.config.Extent(Axis::kQueries));
  const int num_loaders = std::min({rank.num_threads, QuantizedStaging::kMostLoaders});
  return std::max(floats, batches + num_loaders * rows_bytes(whole_width));
}

// The largest step: its plan, the same again as a message, and the back end's lists by row.
int64_t StepBytes(const JobPlan& job) {
  const StepLimits& limits = job.limits;
  const size_t plan =
      limits.max_num_tokens * (sizeof(TokenId) + sizeof(Readout)) +
      limits.max_num_seqs * (2 * sizeof(Chunk) + kMaxLogitBiases * sizeof(LogitBias)) +
      limits.max_restored_tokens() * sizeof(TokenId) +
      job.kv.max_assignments() * sizeof(PageAssignment) +
      (int64_t{job.pool.ceiling_pages} + job.pool.swap_pages) * sizeof(PageCopy);
  return static_cast<int64_t>(2 * plan + limits.max_num_tokens * (sizeof(ReadoutResult) + 64));
}

int64_t SchedulerBytes(const JobPlan& job) {
  const int64_t block_bytes = kSchedulerBytesPerBlock + (job.speculates ? kLookupBytesPerBlock : 0);
  return kSchedulerBytesPerPage * job.pool.ceiling_pages +
         block_bytes * job.limits.max_num_seqs * CeilDiv(job.limits.max_model_len, kBlockTokens);
}

// Small enough that a server with no requests is still within 5% or 32 MiB of its plan. Steps and
// the scheduler are idle then too, so in a small plan the reserve gives way to them.
int64_t RequestReserveBytes(const JobPlan& job) {
  const Ledger& ledger = job.ranks[0].ledger;
  const int64_t allocated =
      ledger.weights_bytes + ledger.workspace_bytes + job.KvBytes(0, job.pool.ceiling_pages);
  const int64_t least =
      std::max(kSmallReserveBytes - StepBytes(job) - SchedulerBytes(job), 16 * kMiB);
  return std::clamp(allocated / 36, least, 2 * kLargestCapBytes);
}

int64_t CpuOverheadBytes(const JobPlan& job, int rank) {
  const RankPlan& own = job.ranks[rank];
  int64_t always = kProgramBytes + kStackBytes * own.num_threads +
                   kMpiBytesPerPeer * (std::ssize(job.ranks) - 1);
  int64_t serving = StepBytes(job);
  if (rank == 0) {
    always += kTokenizerBytesPerToken * job.config.vocab_size;
    serving += SchedulerBytes(job) + RequestReserveBytes(job);
  }
  return always + std::max(StagingBytes(job, own), serving);
}

// The context, cuBLASLt's kernels, graphs, and NCCL's buffers. These are estimates from published
// reports, on the safe side.
int64_t GpuOverheadBytes(const JobPlan& job) {
  return (job.ranks.size() == 1 ? 1024 : 2560) * kMiB;
}

}  // namespace

int64_t OverheadBytes(const JobPlan& job, int rank) {
  return job.device == Device::kCuda ? GpuOverheadBytes(job) : CpuOverheadBytes(job, rank);
}

RequestCaps CapsFor(const JobPlan& job) {
  if (job.device == Device::kCuda) return {kLargestCapBytes, kLargestCapBytes};
  const Ledger& ledger = job.ranks[0].ledger;
  int64_t room = RequestReserveBytes(job) + ledger.budget_bytes - ledger.peak_bytes();
  // One request is read before its size is known, outside the caps. A small plan with no budget to
  // spare cannot set that much aside and still take a queue.
  room -= std::clamp<int64_t>(room - kSmallReserveBytes, 0, kMaxRequestBytes);
  const int64_t queued_bytes = std::min(room / 3 * 2, kLargestCapBytes);
  return {queued_bytes, std::min(room - queued_bytes, kLargestCapBytes)};
}

}  // namespace lockstep
