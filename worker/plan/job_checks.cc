#include "worker/plan/job_checks.h"

#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/plan/draft.h"
#include "worker/plan/quantization_choice.h"
#include "worker/plan/split.h"

namespace lockstep {

absl::Status CheckOptions(const EngineOptions& options) {
  if (options.memory_limit_bytes && options.gpu_memory_utilization) {
    return InvalidArgument(
        "--memory-limit and --gpu-memory-utilization both set the budget; give only one");
  }
  if (options.kv_cache_dtype == KvDType::kBFloat16 && options.precision == Precision::kFloat32) {
    return InvalidArgument(
        "--dtype float32 keeps KV in float32, and --kv-cache-dtype asks for bfloat16; give only "
        "one");
  }
  if (options.max_kv_tokens && options.max_model_len > options.max_kv_tokens) {
    return InvalidArgument("--max-batch-total-tokens ", *options.max_kv_tokens,
                           " cannot hold one request of --max-model-len ", *options.max_model_len,
                           "; raise the one or lower the other");
  }
  if (!options.kv_cache_memory_bytes) return absl::OkStatus();
  if (options.max_kv_tokens) {
    return InvalidArgument(
        "--kv-cache-memory-bytes and --max-batch-total-tokens both size the cache; give only one");
  }
  if (options.kv_cache_policy == KvPolicy::kElastic) {
    return InvalidArgument(
        "--kv-cache-memory-bytes fixes the size of the cache, and --kv-cache-policy elastic lets "
        "it vary; give only one");
  }
  if (options.memory_limit_bytes && options.kv_cache_memory_bytes > options.memory_limit_bytes) {
    return InvalidArgument("--kv-cache-memory-bytes (", FormatBytes(*options.kv_cache_memory_bytes),
                           ") is more than --memory-limit (",
                           FormatBytes(*options.memory_limit_bytes),
                           "), which includes it; lower the one or raise the other");
  }
  return absl::OkStatus();
}

absl::Status CheckJob(const ModelConfig& config, const EngineOptions& options, int num_ranks) {
  RETURN_IF_ERROR(CheckOptions(options));
  if (config.head_dim > kMaxHeadDim) {
    return absl::UnimplementedError(absl::StrCat("the model's head_dim is ", config.head_dim,
                                                 "; the largest supported is ", kMaxHeadDim));
  }
  if (const int longest = LongestContext(config); options.max_model_len > longest) {
    return InvalidArgument(
        "--max-model-len ", *options.max_model_len, " is longer than ",
        longest == config.max_positions ? "the model's context" : "a page table can hold", "; use ",
        longest, " or less");
  }
  RETURN_IF_ERROR(ChooseFormats(config, options).status());
  return CheckSplit(config, num_ranks, options.tensor_split);
}

}  // namespace lockstep
