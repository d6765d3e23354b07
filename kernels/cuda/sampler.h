// Scores or samples rows of logits, as the CPU's sampler does and with the same random numbers.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/sampling.h"

namespace lockstep::cuda {

struct SamplerParams {
  const Readout* readouts;  // One whose row is padding is skipped.
  int num_readouts;
  const RowInput* rows;
  const LogitBias* biases;
  TokenTable history;  // Only read.

  // The ranks' shards as they were gathered: [rank][readout][shard_width]. May be overwritten.
  float* logits;
  const Range* vocab_of_rank;
  int num_ranks;
  int shard_width;  // A multiple of kPadding.
  int vocab_size;
  float logit_cap;

  void* scratch;  // SamplerScratchBytes of memory that is zero before the first launch.
  ReadoutResult* results;
};

constexpr int64_t SamplerScratchBytes(int max_readouts, int vocab_size) {
  return int64_t{max_readouts} * Padded(vocab_size) * 4;
}

// The same inputs always give the same bits. If a row is not finite, its result has token 0.
void ReadLogits(Variant variant, const SamplerParams& params, Stream stream);

}  // namespace lockstep::cuda
