#include "worker/plan/draft.h"

#include <algorithm>
#include <climits>
#include <tuple>
#include <utility>
#include <vector>

#include "worker/base/status.h"
#include "worker/plan/balance.h"
#include "worker/plan/bisect.h"
#include "worker/plan/cpu_workspace.h"
#include "worker/plan/cuda_workspace.h"
#include "worker/plan/job_checks.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

using enum Shortfall::Limit;

constexpr int kDefaultExpectedContext = 8192;
constexpr int64_t kMaxPages = 1 << 30;  // Page ids are ints, and so are sums of two counts.

int CountPages(int64_t num_pages) { return static_cast<int>(std::min(num_pages, kMaxPages)); }

// A GPU multiplies weights and activations of one type, and never in fp16, which Gemma overflows.
DType WeightDType(const ModelConfig& config, const EngineOptions& options) {
  if (options.precision == Precision::kBFloat16) return DType::kBFloat16;
  if (options.device != Device::kCuda) return config.dtype;
  return options.precision == Precision::kFloat32 ? DType::kFloat32 : DType::kBFloat16;
}

KvBlockFormat KvFormat(const ModelConfig& config, const EngineOptions& options) {
  KvBlockFormat format = {
      options.precision == Precision::kFloat32 ? DType::kFloat32 : DType::kBFloat16,
      config.head_dim};
  if (options.kv_cache_dtype == KvDType::kInt8) format.codes = Codes::kInt8;
  if (options.kv_cache_dtype == KvDType::kFp8) format.codes = Codes::kFp8;
  return format;
}

// For one cut of a model that has its formats.
class Drafter {
 public:
  Drafter(const ModelConfig& config, const EngineOptions& options,
          std::span<const RankResources> resources, std::vector<Shard> shards)
      : config_(config), options_(options), resources_(resources), shards_(std::move(shards)) {
    ModelConfig unquantized = config_;
    unquantized.formats.clear();
    const DType dtype = WeightDType(config_, options_);
    for (Shard& shard : shards_) {
      shard.keeps_sums_whole = options.deterministic;
      weights_.emplace_back(config_, shard, dtype);
      unquantized_bytes_.push_back(WeightSizes(unquantized, shard, dtype).bytes);
    }
  }

  // Neighbours have no say in the context or the ceiling, so that a plan is the same on any day.
  Draft Finish() const {
    JobPlan job = SmallestJob(options_.max_model_len ? *options_.max_model_len : FitContext());
    if (!options_.kv_cache_memory_bytes && !Check(job, kBudget)) RaiseCeiling(job);
    for (const Shortfall::Limit limit : {kHostMemory, kBudget, kKvCacheSize, kFreeMemory}) {
      if (const auto shortfall = Check(job, limit)) return {std::move(job), shortfall};
    }
    job.caps = CapsFor(job);
    return {std::move(job)};
  }

  // The context has no say, so that one that was found to fit still does when it is asked for.
  std::vector<Shard> BalancedShards() const {
    const JobPlan job = SmallestJob(ExpectedContext(config_, {}));
    return CutInShares(config_, BalanceShares(job, options_.kv_cache_memory_bytes));
  }

 private:
  int num_ranks() const { return static_cast<int>(shards_.size()); }

  int FitContext() const {
    const int longest = std::min(LongestContext(config_), options_.max_kv_tokens.value_or(INT_MAX));
    return LastWhere(std::min(ShortestContext(config_), longest), longest, [&](int max_model_len) {
      const JobPlan job = SmallestJob(max_model_len);
      return !Check(job, kBudget) && !Check(job, kKvCacheSize);
    });
  }

  // Its cache has the size that the user chose, or else holds one sequence.
  JobPlan SmallestJob(int max_model_len) const {
    const int max_num_tokens = options_.max_num_batched_tokens;
    const StepLimits limits = {max_model_len, std::min(options_.max_num_seqs, max_num_tokens),
                               max_num_tokens};
    JobPlan job = {.config = config_,
                   .device = options_.device == Device::kCuda ? Device::kCuda : Device::kCpu,
                   .precision = options_.precision,
                   .deterministic = options_.deterministic,
                   .weight_dtype = WeightDType(config_, options_),
                   .kv_format = KvFormat(config_, options_),
                   .limits = limits,
                   .speculates = options_.speculation.max_tokens > 0,
                   .kv = KvLayout(config_.layers, config_.window, limits)};
    for (int rank = 0; rank < num_ranks(); ++rank) {
      const Shard& shard = shards_[rank];
      job.ranks.push_back(
          {.shard = shard,
           .num_threads = resources_[rank].num_threads,
           .page_bytes = job.kv_format.bytes() * shard.kv_heads.size() * job.kv.layers_per_page(),
           .weights = weights_[rank]});
    }

    job.pool.swap_pages = CountPages(options_.swap_space_bytes / job.WidestPageBytes());
    for (int rank = 0; rank < num_ranks(); ++rank) {
      Ledger& ledger = job.ranks[rank].ledger;
      ledger.weights_bytes = weights_[rank].bytes;
      ledger.unquantized_weights_bytes = unquantized_bytes_[rank];
      ledger.workspace_bytes = job.device == Device::kCuda ? CudaWorkspace(job, rank).total_bytes
                                                           : CpuWorkspace(job, rank).total_bytes();
      ledger.swap_bytes = job.pool.swap_pages * job.ranks[rank].page_bytes;
      ledger.budget_bytes = BudgetBytes(job, rank);
    }
    const std::optional<int64_t> chosen = options_.kv_cache_memory_bytes;
    SetCeiling(
        job, chosen ? CountPages(*chosen / job.WidestPageBytes()) : job.kv.PagesFor(max_model_len));
    return job;
  }

  // Never more than there is. On a CPU, the swap space comes out of the same memory.
  int64_t BudgetBytes(const JobPlan& job, int rank) const {
    const int64_t memory_bytes = resources_[rank].memory_bytes;
    const int64_t swap_bytes = job.device == Device::kCpu ? job.ranks[rank].ledger.swap_bytes : 0;
    return std::clamp<int64_t>(memory_bytes - swap_bytes, 0, WantedBudget(options_, memory_bytes));
  }

  // Sets all that depends on the ceiling, the overhead included.
  void SetCeiling(JobPlan& job, int num_pages) const {
    const bool fixed =
        options_.kv_cache_memory_bytes || options_.kv_cache_policy == KvPolicy::kFixed;
    const int floor_tokens = std::min(job.limits.max_model_len, ExpectedContext(config_, options_));
    const int64_t rung_bytes = int64_t{job.device == Device::kCuda ? 64 : 8} << 20;
    KvPool& pool = job.pool;
    pool.ceiling_pages = num_pages;
    pool.floor_pages = fixed ? num_pages : job.kv.PagesFor(floor_tokens);
    pool.rung_pages =
        std::max(std::min(CountPages(rung_bytes / job.WidestPageBytes()), num_pages / 16), 1);
    for (int rank = 0; rank < num_ranks(); ++rank) {
      Ledger& ledger = job.ranks[rank].ledger;
      ledger.kv_floor_bytes = job.KvBytes(rank, pool.floor_pages);
      ledger.kv_ceiling_bytes = job.KvBytes(rank, pool.ceiling_pages);
      ledger.overhead_bytes = OverheadBytes(job, rank);
    }
  }

  // A search and not a division, because the overhead grows with the ceiling.
  void RaiseCeiling(JobPlan& job) const {
    const int sequence_pages = job.pool.ceiling_pages;
    int most = CountPages(int64_t{sequence_pages} * job.limits.max_num_seqs);
    for (const RankPlan& rank : job.ranks) {
      most = std::min(most, CountPages(rank.ledger.budget_bytes / rank.page_bytes + 1));
    }
    if (const std::optional<int> tokens = options_.max_kv_tokens) {
      // The inverse of JobPlan::kv_capacity.
      const int64_t pages = int64_t{sequence_pages} * (*tokens / kBlockTokens) /
                            CeilDiv(job.limits.max_model_len, kBlockTokens);
      most = std::min(most, std::max(CountPages(pages), sequence_pages));
    }
    const int ceiling = LastWhere(sequence_pages, most, [&](int num_pages) {
      SetCeiling(job, num_pages);
      const std::optional<Shortfall> shortfall = Check(job, kBudget);
      // The last size to fail is one page above the answer.
      if (shortfall) job.limiting_rank = shortfall->rank;
      return !shortfall;
    });
    SetCeiling(job, ceiling);
  }

  std::optional<Shortfall> Check(const JobPlan& job, Shortfall::Limit limit) const {
    std::optional<Shortfall> worst;
    for (int rank = 0; rank < num_ranks(); ++rank) {
      const auto [needed, available] = NeededAndAvailable(job, limit, rank);
      if (available && needed - *available > (worst ? worst->missing_bytes() : 0)) {
        worst = {limit, rank, needed, *available};
      }
    }
    return worst;
  }

  std::pair<int64_t, std::optional<int64_t>> NeededAndAvailable(const JobPlan& job,
                                                                Shortfall::Limit limit,
                                                                int rank) const {
    const Ledger& ledger = job.ranks[rank].ledger;
    const RankResources& has = resources_[rank];
    switch (limit) {
      case kHostMemory:
        return {ledger.swap_bytes, has.host_bytes};
      case kBudget:
        return {ledger.peak_bytes(), ledger.budget_bytes};
      case kKvCacheSize:
        return {job.kv.PagesFor(job.limits.max_model_len) * job.ranks[rank].page_bytes,
                options_.kv_cache_memory_bytes};
      case kFreeMemory:
        break;
    }
    return {ledger.fixed_bytes() + ledger.kv_floor_bytes, has.memory_bytes - has.unavailable_bytes};
  }

  const ModelConfig& config_;
  const EngineOptions& options_;
  std::span<const RankResources> resources_;
  std::vector<Shard> shards_;
  std::vector<WeightSizes> weights_;
  std::vector<int64_t> unquantized_bytes_;
};

// Cards of one model differ a little, by their drivers.
bool HasUnlikeGpus(const EngineOptions& options, std::span<const RankResources> resources) {
  constexpr int kAlikePercent = 3;
  const auto budget = [&](const RankResources& rank) {
    return std::min(WantedBudget(options, rank.memory_bytes), rank.memory_bytes);
  };
  const auto [least, most] = std::ranges::minmax(resources, {}, budget);
  return options.device == Device::kCuda &&
         budget(most) - budget(least) > budget(least) / 100 * kAlikePercent;
}

// The greater, the more fits. Neighbours have no say.
std::tuple<bool, int64_t, int, int> Merit(const Draft& draft) {
  const std::optional<Shortfall>& shortfall = draft.shortfall;
  if (shortfall && shortfall->limit != kFreeMemory) {
    return {shortfall->limit != kHostMemory, -shortfall->missing_bytes(), 0, 0};
  }
  return {true, 0, draft.job.limits.max_model_len, draft.job.pool.ceiling_pages};
}

}  // namespace

absl::StatusOr<Draft> DraftJob(const ModelConfig& config, const EngineOptions& options,
                               std::span<const RankResources> resources) {
  RETURN_IF_ERROR(CheckJob(config, options, std::ssize(resources)));
  const ModelConfig formatted = *ChooseFormats(config, options);
  const auto drafter = [&](std::vector<Shard> shards) {
    return Drafter(formatted, options, resources, std::move(shards));
  };
  const Drafter plain = drafter(*CutModel(formatted, std::ssize(resources), options.tensor_split));
  Draft draft = plain.Finish();
  if (!options.tensor_split.empty() || !HasUnlikeGpus(options, resources)) return draft;
  // Twice, because the workspaces change a little with the shares.
  Draft balanced = drafter(drafter(plain.BalancedShards()).BalancedShards()).Finish();
  return std::move(Merit(balanced) >= Merit(draft) ? balanced : draft);
}

int64_t WantedBudget(const EngineOptions& options, int64_t memory_bytes) {
  const double share = options.gpu_memory_utilization.value_or(kDefaultUtilization);
  return options.memory_limit_bytes.value_or(
      static_cast<int64_t>(share * static_cast<double>(memory_bytes)));
}

int LongestContext(const ModelConfig& config) {
  // At worst, each layer has pages of its own.
  const int64_t numbered = kMaxPages / config.num_layers() * kBlockTokens;
  return static_cast<int>(std::min<int64_t>(config.max_positions, numbered));
}

int ShortestContext(const ModelConfig& config) {
  return std::min(config.max_positions, kBlockTokens);
}

int ExpectedContext(const ModelConfig& config, const EngineOptions& options) {
  return options.max_model_len.value_or(std::min(
      {config.max_positions, kDefaultExpectedContext, options.max_kv_tokens.value_or(INT_MAX)}));
}

bool IsCutEvenly(const JobPlan& job) {
  const auto same = [](const RankPlan& rank, const Shard& even) {
    const Shard& own = rank.shard;
    return own.heads == even.heads && own.ffn == even.ffn && own.vocab == even.vocab;
  };
  return std::ranges::equal(job.ranks, *CutModel(job.config, std::ssize(job.ranks)), same);
}

int64_t BytesReadPerToken(const JobPlan& job, int rank) {
  const RankPlan& plan = job.ranks[rank];
  const bool tied = job.config.Find(Role::kHead) == nullptr;
  int64_t bytes = plan.ledger.weights_bytes;
  for (const TensorSpec& spec : job.config.tensors) {
    if (!spec.is_table() || (tied && spec.role == Role::kEmbedding)) continue;
    const MatrixCut table(job.config, plan.shard, {spec.role});
    bytes -=
        MatrixBytes(job.weight_dtype, table.quantization(), table.rows().size(), table.width());
  }
  return bytes;
}

}  // namespace lockstep
