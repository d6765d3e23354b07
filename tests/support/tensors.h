#pragma once

#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/base/status.h"
#include "worker/checkpoint/tensor_file.h"

namespace lockstep {

// The whole of an F32 or I32 tensor.
template <typename T>
  requires std::is_same_v<T, float> || std::is_same_v<T, int32_t>
absl::StatusOr<std::vector<T>> ReadTensor(const TensorFile& file, absl::string_view name) {
  const absl::string_view dtype = std::is_same_v<T, float> ? "F32" : "I32";
  const StoredTensor* tensor = file.Find(name);
  if (tensor == nullptr || tensor->dtype != dtype) {
    return InvalidArgument(file.path().string(), " has no ", dtype, " tensor ", name);
  }
  std::vector<T> values(tensor->num_bytes / sizeof(T));
  RETURN_IF_ERROR(file.Read(*tensor, 0, std::as_writable_bytes(std::span(values))));
  return values;
}

}  // namespace lockstep
