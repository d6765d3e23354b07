// A job's shards, limits and memory: pure arithmetic, so every rank arrives at the same plan.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/checkpoint/model_config.h"
#include "worker/plan/kv_layout.h"
#include "worker/plan/options.h"
#include "worker/plan/shard.h"
#include "worker/plan/workspace.h"

namespace lockstep {

// A rank's share of its host.
struct RankResources {
  int64_t memory_bytes;
  int num_threads;
};

struct RankPlan {
  Shard shard;
  int num_threads;
  int64_t weights_bytes;
  Workspace workspace;
  int64_t page_bytes;
};

struct JobPlan {
  ModelConfig config;
  Precision precision;
  DType weight_dtype;
  KvBlockFormat kv_format;
  StepLimits limits;
  KvLayout kv;
  int num_pages;  // On every rank; enough for one sequence of max_model_len.
  std::vector<RankPlan> ranks;
};

// Without an explicit max_model_len, takes the model's or else the longest that fits. Fails with
// kOutOfRange if the model does not fit.
absl::StatusOr<JobPlan> PlanJob(const ModelConfig& config, const EngineOptions& options,
                                std::span<const RankResources> resources);

// Refuses what no amount of memory would make possible.
absl::Status CheckJob(const ModelConfig& config, const EngineOptions& options, int num_ranks);

}  // namespace lockstep
