// Everything that a CPU rank needs for a step besides weights and KV. The back end carves these
// very sizes from one allocation.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "worker/checkpoint/model_config.h"
#include "worker/plan/kv_layout.h"
#include "worker/plan/shard.h"

namespace lockstep {

// The activations that pass between the back end's operations; each has a row for each token.
enum class Buffer : uint8_t {
  kResidual,
  kNormed,    // The residual, normalized for the next block.
  kQkv,       // This rank's queries, keys and values; each of the three is padded.
  kAttended,  // This rank's heads.
  kFfn,       // This rank's part of the MLP's inner layer.
};
inline constexpr int kNumBuffers = 5;

// Logits are computed for this many rows at a time, however many a step wants.
inline constexpr int kLogitsTileRows = 48;

struct Workspace {
  Workspace(const ModelConfig& config, std::span<const Shard> shards, int rank, int num_threads,
            const StepLimits& limits, const KvLayout& kv);

  std::array<int, kNumBuffers> widths;  // By Buffer, padded.
  int logits_width;                     // Of the widest shard of the vocabulary, padded.

  // Counts of four-byte elements.
  std::array<int64_t, kNumBuffers> buffers;
  int64_t matmul_input;
  int64_t rotations;  // For one kind of layer.
  int64_t page_table;
  int64_t token_table;
  int64_t sampler;  // For one thread.

  int64_t private_bytes;   // All of those together.
  int64_t exchange_bytes;  // The most that a rank shares at once; the same on every rank.

  // A rank has two buffers to share, and uses them in turn.
  int64_t total_bytes() const { return private_bytes + 2 * exchange_bytes; }
};

}  // namespace lockstep
