#include "worker/checkpoint/model_tensors.h"

#include <glog/logging.h>

namespace lockstep {

bool TensorShape::Contains(Range row_range, Range column_range) const {
  const auto within = [](Range range, int extent) {
    return 0 <= range.begin && range.begin <= range.end && range.end <= extent;
  };
  return within(row_range, rows) && within(column_range, columns);
}

std::vector<TensorId> ListTensors(const ModelConfig& config) {
  std::vector<TensorId> tensors;
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    for (const TensorSpec& spec : config.tensors) {
      if (layer > 0 && !spec.in_each_layer()) continue;
      tensors.push_back({spec.role, layer});
      if (spec.has_bias) tensors.push_back({spec.role, layer, true});
    }
  }
  return tensors;
}

TensorShape ShapeOf(const ModelConfig& config, TensorId tensor) {
  const TensorSpec* spec = config.Find(tensor.role);
  CHECK(spec != nullptr && (spec->has_bias || !tensor.bias))
      << "no such tensor of role " << static_cast<int>(tensor.role);
  if (tensor.bias) return {1, config.Extent(spec->outputs())};
  return {config.Extent(spec->rows), config.Extent(spec->columns)};
}

bool IsMatrix(const ModelConfig& config, TensorId tensor) {
  return !tensor.bias && config.Find(tensor.role)->rows != Axis::kOne;
}

}  // namespace lockstep
