// The safetensors format: eight bytes of length, a JSON header, then the tensors end to end.
#pragma once

#include <filesystem>
#include <utility>

#include <absl/status/statusor.h>

#include "worker/checkpoint/tensor_file.h"

namespace lockstep {

// Its tensors are dense, and cover its data exactly.
class SafetensorsFile : public TensorFile {
 public:
  static absl::StatusOr<SafetensorsFile> Open(const std::filesystem::path& path);

 private:
  SafetensorsFile(BinaryFile file, Tensors tensors)
      : TensorFile(std::move(file), std::move(tensors)) {}
};

}  // namespace lockstep
