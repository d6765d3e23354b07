// Which tensors a config calls for, and their shapes.
#pragma once

#include <vector>

#include "kernels/types.h"
#include "worker/checkpoint/model_config.h"

namespace lockstep {

struct TensorId {
  Role role;
  int layer = 0;
  bool bias = false;
};

struct TensorShape {
  int rows = 0;
  int columns = 0;

  bool Contains(Range row_range, Range column_range) const;
};

// Every weight and bias of a model. Those outside the layers are at layer 0.
std::vector<TensorId> ListTensors(const ModelConfig& config);

// `tensor` must be one that the model has. A norm or a bias is a single row.
TensorShape ShapeOf(const ModelConfig& config, TensorId tensor);

bool IsMatrix(const ModelConfig& config, TensorId tensor);

}  // namespace lockstep
