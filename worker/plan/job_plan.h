// A job's shards, limits and memory: pure arithmetic, so every rank arrives at the same plan.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/checkpoint/model_config.h"
#include "worker/plan/kv_layout.h"
#include "worker/plan/kv_pool.h"
#include "worker/plan/ledger.h"
#include "worker/plan/matrix_cut.h"
#include "worker/plan/options.h"
#include "worker/plan/overhead.h"
#include "worker/plan/shard.h"

namespace lockstep {

// A rank's GPU, or its share of its host.
struct RankResources {
  int64_t memory_bytes;
  int num_threads;
  int64_t unavailable_bytes = 0;      // Of a GPU's memory, what other processes hold.
  std::optional<int64_t> host_bytes;  // Its share of the host, which holds its swap space.
};

struct RankPlan {
  Shard shard;
  int num_threads;
  int64_t page_bytes;
  WeightSizes weights;
  Ledger ledger;
};

struct JobPlan {
  ModelConfig config;  // With the formats that its matrices have once loaded.
  Device device;
  Precision precision;
  bool deterministic;  // No order of summation may depend on the shards or on the batch.
  DType weight_dtype;  // Of the matrices that are not quantized.
  KvBlockFormat kv_format;
  StepLimits limits;
  bool speculates;
  KvLayout kv;
  KvPool pool;
  RequestCaps caps;
  std::vector<RankPlan> ranks;
  std::optional<int> limiting_rank;  // Whose budget sets the ceiling, if a budget does.

  // What a cache of `num_pages` takes on `rank`. A GPU commits memory in units of 2 MiB.
  int64_t KvBytes(int rank, int num_pages) const;
  int64_t WidestPageBytes() const;  // Ranks with more KV heads have larger pages.

  KvCapacity kv_capacity() const;

  // The stride of every rank's logits: the widest shard of the vocabulary, in whole 256 bytes.
  int LogitsWidth() const;
};

// These two are in planner.cc.

// The plan of DraftJob. If that does not fit, fails with kOutOfRange, and says what would.
absl::StatusOr<JobPlan> PlanJob(const ModelConfig& config, const EngineOptions& options,
                                std::span<const RankResources> resources);

// For GPUs that have warmed up: where `measured` overhead is above the plan's bound, takes it into
// the ledger, and lowers the ceiling until the budget holds again. Fails with kOutOfRange, and
// changes nothing, if that leaves less than the floor or one full sequence.
absl::Status LowerCeiling(JobPlan& job, std::span<const MeasuredMemory> measured);

}  // namespace lockstep
