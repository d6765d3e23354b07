#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

struct LayerWeights {
  Norm attention_norm;
  std::vector<Linear> qkv;  // One, unless their formats differ.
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
  Embedding embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Linear project_out;
  Linear head;  // The embedding again, if they are tied.
};

// Reads only the rank's slices of the checkpoint, whose formats are those of `job.config`.
absl::StatusOr<Weights> LoadWeights(const JobPlan& job, int rank, const Checkpoint& checkpoint,
                                    Backend& backend);

}  // namespace lockstep
