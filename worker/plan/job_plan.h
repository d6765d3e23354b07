// A job's shards, limits and memory: pure arithmetic, so every rank arrives at the same plan.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/checkpoint/model_config.h"
#include "worker/plan/kv_layout.h"
#include "worker/plan/kv_pool.h"
#include "worker/plan/ledger.h"
#include "worker/plan/options.h"
#include "worker/plan/overhead.h"
#include "worker/plan/shard.h"

namespace lockstep {

// A rank's GPU, or its share of its host.
struct RankResources {
  int64_t memory_bytes;
  int num_threads;
  int64_t unavailable_bytes = 0;  // Of a GPU's memory, what other processes hold.
};

struct RankPlan {
  Shard shard;
  int num_threads;
  int64_t page_bytes;
  Ledger ledger;
};

struct JobPlan {
  ModelConfig config;
  Device device;
  Precision precision;
  DType weight_dtype;
  KvBlockFormat kv_format;
  StepLimits limits;
  KvLayout kv;
  KvPool pool;
  RequestCaps caps;
  std::vector<RankPlan> ranks;

  // What a cache of `num_pages` takes on `rank`. A GPU commits memory in units of 2 MiB.
  int64_t KvBytes(int rank, int num_pages) const;

  KvCapacity kv_capacity() const;

  // The stride of every rank's logits: the widest shard of the vocabulary, in whole 256 bytes.
  int LogitsWidth() const;
};

// Plans for GPUs if `options.device` is kCuda, else for CPUs.
// Without an explicit max_model_len, takes the model's or else the longest that fits. Fails with
// kOutOfRange if the model does not fit.
absl::StatusOr<JobPlan> PlanJob(const ModelConfig& config, const EngineOptions& options,
                                std::span<const RankResources> resources);

// Refuses what no amount of memory would make possible.
absl::Status CheckJob(const ModelConfig& config, const EngineOptions& options, int num_ranks);

}  // namespace lockstep
