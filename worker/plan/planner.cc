// The ways to a JobPlan that fits, or else to an error that says what would.

#include <algorithm>
#include <string>
#include <utility>

#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/plan/bisect.h"
#include "worker/plan/draft.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/machine.h"
#include "worker/plan/suggestions.h"

namespace lockstep {
namespace {

// What would run in `num_pages`, the most that `job` turns out to have room for.
std::string WayToFit(const JobPlan& job, int num_pages) {
  const int max_model_len = job.limits.max_model_len;
  const int longest =
      LastWhere(0, max_model_len, [&](int length) { return job.kv.PagesFor(length) <= num_pages; });
  if (longest == 0) return "use more GPUs with -np, or raise the budget";
  std::string way = "use";
  if (longest < max_model_len) absl::StrAppend(&way, " --max-model-len ", longest);
  if (job.pool.floor_pages == job.pool.ceiling_pages) {
    absl::StrAppend(&way, " --kv-cache-memory-bytes ", num_pages * job.WidestPageBytes());
  }
  return way;
}

}  // namespace

absl::StatusOr<JobPlan> PlanJob(const ModelConfig& config, const EngineOptions& options,
                                std::span<const RankResources> resources) {
  ASSIGN_OR_RETURN(Draft draft, DraftJob(config, options, resources));
  if (draft.fits()) return std::move(draft.job);
  return Refusal(draft, Suggest(config, draft, options, MachineOf(draft.job.device, resources)));
}

absl::Status LowerCeiling(JobPlan& job, std::span<const MeasuredMemory> measured) {
  if (job.device != Device::kCuda) return absl::OkStatus();
  JobPlan lowered = job;
  int& ceiling = lowered.pool.ceiling_pages;
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    Ledger& ledger = lowered.ranks[rank].ledger;
    ledger.overhead_bytes =
        std::max(ledger.overhead_bytes, measured[rank].overhead_bytes.value_or(0));
    const int most = LastWhere(0, ceiling, [&](int num_pages) {
      return ledger.fixed_bytes() + job.KvBytes(rank, num_pages) <= ledger.budget_bytes;
    });
    if (most < std::exchange(ceiling, most)) lowered.limiting_rank = rank;
  }

  const int least = std::max(job.pool.floor_pages, job.kv.PagesFor(job.limits.max_model_len));
  if (ceiling < least) {
    const int rank = *lowered.limiting_rank;
    const Ledger& ledger = lowered.ranks[rank].ledger;
    const int64_t missing = ledger.fixed_bytes() + job.KvBytes(rank, least) - ledger.budget_bytes;
    return absl::OutOfRangeError(absl::StrCat(
        "the model does not fit, by ", FormatBytes(missing), ": CUDA and its libraries took ",
        FormatBytes(ledger.overhead_bytes), " on rank ", rank, ", where the plan allowed ",
        FormatBytes(job.ranks[rank].ledger.overhead_bytes), "; ", WayToFit(job, ceiling)));
  }
  // In place, since the back end holds references into the plan.
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    job.ranks[rank].ledger = lowered.ranks[rank].ledger;
    job.ranks[rank].ledger.kv_ceiling_bytes = job.KvBytes(rank, ceiling);
  }
  job.pool = lowered.pool;
  job.limiting_rank = lowered.limiting_rank;
  return absl::OkStatus();
}

}  // namespace lockstep
