// What a user can choose about the engine. `run`, `serve`, `plan` and the worker share these.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/quantization.h"

namespace lockstep {

enum class Device : uint8_t { kAuto, kCpu, kCuda };

enum class Precision : uint8_t {
  kAuto,      // bf16, except that a CPU keeps weights as they are stored.
  kBFloat16,  // Weights and KV in bf16.
  kFloat32,   // Nothing is rounded. A CPU keeps weights as stored, since widening them is exact.
};

enum class LoadFormat : uint8_t { kFiles, kDummy };

enum class KvPolicy : uint8_t {
  kElastic,  // Between a floor and a ceiling, following the load.
  kFixed,    // The ceiling, from the start.
};

enum class KvDType : uint8_t {
  kAuto,  // bf16, or fp32 with Precision::kFloat32.
  kBFloat16,
  kInt8,
  kFp8,
};

// A value of --quantization or --quantize.
struct QuantizationWord {
  const char* word;
  Codes codes;              // What it makes of floats; kNone if it only names a method.
  const char* method = "";  // The quant_method of the checkpoints that it names.
};

// Speculative decoding by prompt lookup.
struct Speculation {
  static constexpr int kMaxTokens = 32;
  static constexpr int kMaxMatch = 64;

  int max_tokens = 0;  // Guessed for one sequence in one step. 0 turns it off.
  int min_match = 2;   // Fewer tokens in common are no reason to guess.
  int max_match = 16;  // A search compares no more than this.
};

inline constexpr double kDefaultUtilization = 0.92;

struct EngineOptions {
  Device device = Device::kAuto;
  Precision precision = Precision::kAuto;
  LoadFormat load_format = LoadFormat::kFiles;
  const QuantizationWord* quantization = nullptr;
  const QuantizationWord* quantize = nullptr;
  std::optional<Codes> head_quantization;
  KvDType kv_cache_dtype = KvDType::kAuto;
  bool deterministic = false;
  Speculation speculation;
  std::vector<double> tensor_split;  // The ranks' shares of the model; empty leaves them to us.
  std::optional<int> threads;        // Of each CPU rank.
  std::optional<int> max_model_len;
  int max_num_seqs = 256;
  int max_num_batched_tokens = 2048;
  std::optional<int> max_kv_tokens;  // Of all requests together: a bound on the KV's ceiling.

  // Sizes are of each rank.
  std::optional<double> gpu_memory_utilization;
  std::optional<int64_t> memory_limit_bytes;
  std::optional<int64_t> kv_cache_memory_bytes;
  std::optional<KvPolicy> kv_cache_policy;
  double kv_idle_seconds = 60;
  int64_t swap_space_bytes = 0;
  bool enable_prefix_caching = true;

  bool enforce_eager = false;             // No CUDA graphs.
  int distributed_timeout_seconds = 120;  // For a stall in start-up, or a phase of connecting GPUs.
  bool profile = false;                   // Each rank says where its time went.
};

}  // namespace lockstep
