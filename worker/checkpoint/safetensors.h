// The safetensors format: eight bytes of length, a JSON header, then the tensors end to end.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/status.h"
#include "worker/checkpoint/tensor_file.h"

namespace lockstep {

// Its tensors are dense, and cover its data exactly.
class SafetensorsFile : public TensorFile {
 public:
  static absl::StatusOr<SafetensorsFile> Open(const std::filesystem::path& path);

  // The whole of an F32 or I32 tensor.
  template <typename T>
    requires std::is_same_v<T, float> || std::is_same_v<T, int32_t>
  absl::StatusOr<std::vector<T>> ReadAll(absl::string_view name) const {
    const absl::string_view dtype = std::is_same_v<T, float> ? "F32" : "I32";
    const StoredTensor* tensor = Find(name);
    if (tensor == nullptr || tensor->dtype != dtype) {
      return InvalidArgument(path().string(), " has no ", dtype, " tensor ", name);
    }
    std::vector<T> values(tensor->num_bytes / sizeof(T));
    RETURN_IF_ERROR(Read(*tensor, 0, std::as_writable_bytes(std::span(values))));
    return values;
  }

 private:
  SafetensorsFile(BinaryFile file, Tensors tensors)
      : TensorFile(std::move(file), std::move(tensors)) {}
};

}  // namespace lockstep
