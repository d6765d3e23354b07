#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/quantized_rows.h"
#include "kernels/types.h"
#include "worker/checkpoint/model_config.h"
#include "worker/checkpoint/model_tensors.h"

namespace lockstep {

// A model's tensors by role, each known to exist with the shape that its TensorSpec gives.
// Any thread may call it.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual TensorFormat format(TensorId tensor) const = 0;

  // For floats.

  virtual DType dtype(TensorId tensor) const = 0;

  // Copies a slice to `out`, dense and row-major, in the tensor's own dtype. Reads nothing else.
  virtual absl::Status Read(TensorId tensor, Range rows, Range columns, std::byte* out) const = 0;

  // For quantized matrices.

  // Resizes `out` to a slice, with the scales of the groups that it touches. With a column order,
  // `columns` are places in that order, in which groups are runs.
  virtual absl::Status ReadQuantized(TensorId tensor, Range rows, Range columns,
                                     QuantizedRows& out) const = 0;

  // The column at each place.
  virtual absl::StatusOr<std::vector<int32_t>> ReadColumnOrder(TensorId tensor) const = 0;
};

// Reads the headers of the weight files in `folder`, and checks every tensor of `config`.
// Other tensors in the files are ignored. If `config` has a quant_method, it must be the folder's.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& folder,
                                                           const ModelConfig& config);

// Gives the files the last word on `config`'s formats, and on its dtype: the narrowest that holds
// all the float matrices exactly.
void AdoptStoredFormats(const Checkpoint& checkpoint, ModelConfig& config);

// Random weights in `config.dtype`. A value depends on its place alone, not on how it is sliced.
std::unique_ptr<Checkpoint> DummyCheckpoint(const ModelConfig& config);

}  // namespace lockstep
