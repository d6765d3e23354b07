#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/base/sizes.h"
#include "worker/plan/draft.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/quantization_choice.h"
#include "worker/plan/suggestions.h"

namespace lockstep {

inline constexpr int64_t kMiB = 1 << 20;
inline constexpr int64_t kGiB = 1 << 30;

inline ModelConfig Config(const std::string& name) {
  return ReadModelConfig(Fixture("configs") / name).value();
}

inline absl::StatusOr<JobPlan> LlamaOn(const std::vector<RankResources>& gpus,
                                       EngineOptions options = {}) {
  options.device = Device::kCuda;
  return PlanJob(Config("llama-3.1-8b"), options, gpus);
}

inline std::vector<std::string> Advice(const std::string& name, EngineOptions options,
                                       const Machine& machine, int num_ranks) {
  options.device = machine.device();
  const Draft draft = DraftJob(Config(name), options, machine.Divide(num_ranks, {})).value();
  EXPECT_FALSE(draft.fits());
  std::vector<std::string> texts;
  for (const Suggestion& one : Suggest(Config(name), draft, options, machine))
    texts.push_back(one.text);
  return texts;
}

inline std::vector<double> ParseSplit(absl::string_view text) {
  std::vector<double> split;
  if (text == "auto") return split;
  for (const auto share : absl::StrSplit(text, ',')) split.push_back(std::stod(std::string(share)));
  return split;
}

// What `flags` would make of the options, with a parser of its own.
inline void Apply(std::span<const std::string> flags, EngineOptions& options, int& num_ranks) {
  for (size_t i = 0; i < flags.size(); i += 2) {
    const std::string& flag = flags[i];
    const std::string& text = flags[i + 1];
    const int64_t number = ParseSize(text).value_or(-1);
    if (flag == "-np") num_ranks = number;
    if (flag == "--tensor-split") options.tensor_split = ParseSplit(text);
    if (flag == "--max-model-len") options.max_model_len = number;
    if (flag == "--max-num-seqs") options.max_num_seqs = number;
    if (flag == "--max-num-batched-tokens") options.max_num_batched_tokens = number;
    if (flag == "--memory-limit") options.memory_limit_bytes = number;
    if (flag == "--kv-cache-memory-bytes") options.kv_cache_memory_bytes = number;
    if (flag == "--swap-space") options.swap_space_bytes = number;
    if (flag == "--gpu-memory-utilization") options.gpu_memory_utilization = std::stod(text);
    if (flag == "--quantization")
      options.quantization = &*std::ranges::find(OnLoadWords(), text, &QuantizationWord::word);
    if (flag == "--kv-cache-dtype") options.kv_cache_dtype = KvDType::kInt8;
    if (flag == "--dtype") options.precision = Precision::kBFloat16;
    if (flag == "--kv-cache-policy") options.kv_cache_policy = KvPolicy::kElastic;
  }
}

inline void ExpectSound(const JobPlan& job) {
  EXPECT_GE(job.pool.ceiling_pages, job.kv.PagesFor(job.limits.max_model_len));
  EXPECT_LE(job.pool.floor_pages, job.pool.ceiling_pages);
  for (const auto& [shard, num_threads, page_bytes, weights, ledger] : job.ranks) {
    EXPECT_LE(ledger.peak_bytes(), ledger.budget_bytes);
    EXPECT_GE(ledger.kv_ceiling_bytes, job.pool.ceiling_pages * page_bytes);
    EXPECT_EQ(ledger.kv_ceiling_bytes % (job.device == Device::kCuda ? 2 * kMiB : page_bytes), 0);
  }
  if (!job.limiting_rank) return;
  const RankPlan& rank = job.ranks[*job.limiting_rank];
  EXPECT_LT(rank.ledger.budget_bytes - rank.ledger.peak_bytes(), 2 * rank.page_bytes + 2 * kMiB);
}

}  // namespace lockstep
