#include "worker/plan/job_plan.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/plan/cpu_workspace.h"
#include "worker/plan/cuda_workspace.h"

namespace lockstep {
namespace {

constexpr int kDefaultFloorTokens = 8192;

// A GPU multiplies weights and activations of one type, and never in fp16, which Gemma overflows.
DType WeightDType(const ModelConfig& config, const EngineOptions& options) {
  if (options.precision == Precision::kBFloat16) return DType::kBFloat16;
  if (options.device != Device::kCuda) return config.dtype;
  return options.precision == Precision::kFloat32 ? DType::kFloat32 : DType::kBFloat16;
}

int64_t WeightsBytes(const ModelConfig& config, const Shard& shard, DType dtype) {
  const auto vector_bytes = [](int size) { return Padded(size) * int64_t{sizeof(float)}; };
  int64_t total = 0;
  for (const TensorSpec& tensor : config.tensors) {
    const int rows = shard.Slice(config, tensor.rows).size();
    const int columns = shard.Slice(config, tensor.columns).size();
    int64_t bytes =
        tensor.rows == Axis::kOne ? vector_bytes(columns) : PackedBytes(dtype, rows, columns);
    if (shard.HoldsBias(tensor)) bytes += vector_bytes(rows);
    total += bytes * (tensor.in_each_layer() ? config.num_layers() : 1);
  }
  return total;
}

class Planner {
 public:
  Planner(const ModelConfig& config, const EngineOptions& options,
          std::span<const RankResources> resources)
      : config_(config),
        options_(options),
        resources_(resources),
        shards_(*CutModel(config, std::ssize(resources))) {}

  absl::StatusOr<JobPlan> Plan(int max_model_len) const {
    const int max_num_tokens = options_.max_num_batched_tokens;
    const StepLimits limits = {max_model_len, std::min(options_.max_num_seqs, max_num_tokens),
                               max_num_tokens};
    const Precision precision = options_.precision;
    JobPlan plan = {
        .config = config_,
        .device = options_.device == Device::kCuda ? Device::kCuda : Device::kCpu,
        .precision = precision,
        .weight_dtype = WeightDType(config_, options_),
        .kv_format = {precision == Precision::kFloat32 ? DType::kFloat32 : DType::kBFloat16,
                      config_.head_dim},
        .limits = limits,
        .kv = KvLayout(config_.layers, config_.window, limits)};

    for (int rank = 0; rank < std::ssize(shards_); ++rank) {
      const Shard& shard = shards_[rank];
      plan.ranks.push_back(
          {.shard = shard,
           .num_threads = resources_[rank].num_threads,
           .page_bytes = plan.kv_format.bytes() * shard.kv_heads.size() * plan.kv.layers_per_page(),
           .ledger = {.weights_bytes = WeightsBytes(config_, shard, plan.weight_dtype)}});
    }

    int64_t num_pages = int64_t{plan.kv.PagesFor(max_model_len)} * limits.max_num_seqs;
    for (int rank = 0; rank < std::ssize(shards_); ++rank) {
      plan.ranks[rank].ledger.workspace_bytes = plan.device == Device::kCuda
                                                    ? CudaWorkspace(plan, rank).total_bytes
                                                    : CpuWorkspace(plan, rank).total_bytes();
      plan.ranks[rank].ledger.overhead_bytes = OverheadBytes(plan, rank);
      plan.ranks[rank].ledger.budget_bytes = options_.memory_limit_bytes.value_or(
          static_cast<int64_t>(options_.gpu_memory_utilization.value_or(kDefaultUtilization) *
                               static_cast<double>(resources_[rank].memory_bytes)));
      ASSIGN_OR_RETURN(const int64_t kv_bytes, KvBytes(plan, rank));
      num_pages = std::min(num_pages, kv_bytes / plan.ranks[rank].page_bytes);
    }
    KvPool& pool = plan.pool;
    pool.ceiling_pages =
        static_cast<int>(std::min<int64_t>(num_pages, std::numeric_limits<int>::max()));
    const bool fixed =
        options_.kv_cache_memory_bytes || options_.kv_cache_policy == KvPolicy::kFixed;
    pool.floor_pages = fixed ? pool.ceiling_pages
                             : plan.kv.PagesFor(options_.max_model_len.value_or(
                                   std::min(max_model_len, kDefaultFloorTokens)));
    const int64_t page_bytes = std::ranges::max(plan.ranks, {}, &RankPlan::page_bytes).page_bytes;
    const int64_t rung_bytes = int64_t{plan.device == Device::kCuda ? 64 : 8} << 20;
    pool.rung_pages =
        std::max(std::min(static_cast<int>(rung_bytes / page_bytes), pool.ceiling_pages / 16), 1);
    pool.swap_pages = static_cast<int>(options_.swap_space_bytes / page_bytes);
    for (int rank = 0; rank < std::ssize(shards_); ++rank) {
      Ledger& ledger = plan.ranks[rank].ledger;
      ledger.kv_floor_bytes = plan.KvBytes(rank, pool.floor_pages);
      ledger.kv_ceiling_bytes = plan.KvBytes(rank, pool.ceiling_pages);
      ledger.swap_bytes = pool.swap_pages * plan.ranks[rank].page_bytes;
    }
    plan.caps = CapsFor(plan);
    return plan;
  }

 private:
  // What `rank` may spend on KV, which must hold one sequence.
  absl::StatusOr<int64_t> KvBytes(const JobPlan& job, int rank) const {
    const RankPlan& plan = job.ranks[rank];
    const int max_model_len = job.limits.max_model_len;
    const int64_t sequence_bytes = job.kv.PagesFor(max_model_len) * plan.page_bytes;
    const std::optional<int64_t> chosen = options_.kv_cache_memory_bytes;
    if (chosen && *chosen < sequence_bytes) {
      return absl::OutOfRangeError(absl::StrCat(
          "a sequence of ", max_model_len, " tokens needs ", FormatBytes(sequence_bytes),
          " of KV on rank ", rank, ", but --kv-cache-memory-bytes is ", FormatBytes(*chosen),
          "; raise it, or lower --max-model-len"));
    }
    const RankResources& has = resources_[rank];
    const int64_t free = has.memory_bytes - has.unavailable_bytes;
    const int64_t budget = std::min(free, plan.ledger.budget_bytes);
    const int64_t working_bytes = plan.ledger.workspace_bytes + plan.ledger.overhead_bytes;
    const int64_t left = budget - plan.ledger.weights_bytes - working_bytes;
    const int64_t needed = chosen.value_or(sequence_bytes);
    if (needed <= left) return chosen.value_or(left);

    const bool crowded = budget == free;
    return absl::OutOfRangeError(absl::StrCat(
        "the model does not fit: rank ", rank, " has ", FormatBytes(budget),
        crowded ? " free" : " to use", " of ", FormatBytes(has.memory_bytes), ", and needs ",
        FormatBytes(plan.ledger.weights_bytes), " for weights, ", FormatBytes(working_bytes),
        " to work in and ", FormatBytes(needed), " for KV; ",
        crowded ? "stop what else uses the GPU, " : "",
        job.device == Device::kCuda ? "use more GPUs with -np" : "use more memory", ", or lower ",
        chosen ? "--kv-cache-memory-bytes" : "--max-model-len", " or --max-num-batched-tokens"));
  }

  const ModelConfig& config_;
  const EngineOptions& options_;
  std::span<const RankResources> resources_;
  std::vector<Shard> shards_;
};

}  // namespace

int64_t JobPlan::KvBytes(int rank, int num_pages) const {
  return RoundUp(num_pages * ranks[rank].page_bytes,
                 int64_t{device == Device::kCuda ? 2 << 20 : 1});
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

absl::Status CheckJob(const ModelConfig& config, const EngineOptions& options, int num_ranks) {
  if (config.head_dim > kMaxHeadDim) {
    return absl::UnimplementedError(absl::StrCat("the model's head_dim is ", config.head_dim,
                                                 "; the largest supported is ", kMaxHeadDim));
  }
  if (options.max_model_len > config.max_positions) {
    return InvalidArgument("--max-model-len ", *options.max_model_len,
                           " is longer than the model's context; use ", config.max_positions,
                           " or less");
  }
  return CutModel(config, num_ranks).status();
}

absl::StatusOr<JobPlan> PlanJob(const ModelConfig& config, const EngineOptions& options,
                                std::span<const RankResources> resources) {
  RETURN_IF_ERROR(CheckJob(config, options, std::ssize(resources)));
  const Planner planner(config, options, resources);
  if (options.max_model_len) return planner.Plan(*options.max_model_len);

  const int shortest = std::min(kBlockTokens, config.max_positions);
  const auto lengths = std::views::iota(shortest, config.max_positions + 1);
  const auto too_long =
      std::ranges::partition_point(lengths, [&](int length) { return planner.Plan(length).ok(); });
  return planner.Plan(too_long == lengths.begin() ? shortest : too_long[-1]);
}

}  // namespace lockstep
