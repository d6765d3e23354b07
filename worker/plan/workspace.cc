#include "worker/plan/workspace.h"

#include <algorithm>

#include "kernels/packed_matrix.h"
#include "worker/base/arena.h"
#include "worker/plan/step_plan.h"

namespace lockstep {

Workspace::Workspace(const ModelConfig& config, std::span<const Shard> shards, int rank,
                     int num_threads, const StepLimits& limits, const KvLayout& kv) {
  const auto width = [&](Axis axis) { return Padded(shards[rank].Slice(config, axis).size()); };
  const int hidden = width(Axis::kHidden);
  const int queries = width(Axis::kQueries);
  widths = {hidden, hidden, queries + 2 * width(Axis::kKeys), queries, width(Axis::kFfn)};
  logits_width = 0;
  for (const Shard& shard : shards)
    logits_width = std::max(logits_width, Padded(shard.vocab.size()));

  const int64_t rows = limits.max_num_tokens;
  std::ranges::transform(widths, buffers.begin(), [&](int columns) { return rows * columns; });
  matmul_input = rows * std::max({hidden, queries, width(Axis::kFfn)});
  rotations = rows * config.head_dim;
  page_table = kv.TableSize();
  token_table = int64_t{limits.max_num_seqs} * limits.max_model_len;
  sampler = 3 * int64_t{Padded(config.vocab_size)};  // A row of logits, and two of scratch.

  const auto bytes = [](int64_t elements) { return Arena::Footprint(4 * elements); };
  exchange_bytes = std::max({bytes(rows * hidden), bytes(int64_t{kLogitsTileRows} * logits_width),
                             Arena::Footprint(kLogitsTileRows * sizeof(ReadoutResult))});

  private_bytes = bytes(matmul_input) + std::ssize(config.rope) * bytes(rotations) +
                  bytes(page_table) + bytes(token_table) + bytes(num_threads * sampler);
  for (const int64_t elements : buffers) private_bytes += bytes(elements);
}

}  // namespace lockstep
