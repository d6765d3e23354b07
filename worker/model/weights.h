#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/plan/shard.h"

namespace lockstep {

struct LayerWeights {
  Norm attention_norm;
  Linear qkv;
  Norm query_norm;
  Norm key_norm;
  Linear attention_output;
  Norm post_attention_norm;

  Norm ffn_norm;
  Linear gate;
  Linear up;
  Linear down;
  Norm post_ffn_norm;
};

// One rank's shard, as views of the back end's memory.
struct Weights {
  PackedMatrix embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  PackedMatrix head;  // The embedding again, if they are tied.
};

// Reads only the shard's slices of the checkpoint.
absl::StatusOr<Weights> LoadWeights(const ModelConfig& config, const Shard& shard,
                                    const Checkpoint& checkpoint, Backend& backend);

// The narrowest type that holds all the checkpoint's matrices exactly.
DType StoredDType(const ModelConfig& config, const Checkpoint& checkpoint);

}  // namespace lockstep
