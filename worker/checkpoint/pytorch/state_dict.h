// What the values in a pickle mean to PyTorch. Errors are as PickleReader's.
#pragma once

#include <cstdint>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/checkpoint/pytorch/pickle.h"
#include "worker/checkpoint/tensor_file.h"

namespace lockstep::pytorch {

// An array outside the pickle, of which any number of tensors are views.
struct Storage {
  absl::string_view key;  // Lives as long as the pickle's values.
  absl::string_view dtype;
  int64_t num_elements;
  int64_t num_bytes;
};

// By key, the bytes of the file that each storage takes.
using StoragePlaces = absl::flat_hash_map<absl::string_view, Interval>;

// Whether torch.save writes this name for a dict of plain tensors and parameters.
bool IsStateDictGlobal(absl::string_view name);

absl::StatusOr<Storage> ParseStorage(const Value& persistent_id);

// Entries that are plain data, rather than tensors, are left out.
absl::StatusOr<TensorFile::Tensors> ParseStateDict(const Value& dict, const StoragePlaces& places,
                                                   int64_t file_bytes);

}  // namespace lockstep::pytorch
