// A state dict as torch.save writes it: a pickle that describes each tensor as a view of a storage,
// and the storages' bytes. Since PyTorch 1.6 they are members of a zip; before, they lay end to
// end.
#pragma once

#include <filesystem>
#include <utility>

#include <absl/status/statusor.h>

#include "worker/checkpoint/tensor_file.h"

namespace lockstep {

// Its tensors may overlap, and may have any strides. Opening it runs nothing (see pickle.h).
class PytorchFile : public TensorFile {
 public:
  static absl::StatusOr<PytorchFile> Open(const std::filesystem::path& path);

 private:
  PytorchFile(BinaryFile file, Tensors tensors) : TensorFile(std::move(file), std::move(tensors)) {}
};

}  // namespace lockstep
