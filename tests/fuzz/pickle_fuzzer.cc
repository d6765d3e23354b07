// A pytorch_model.bin, in either container, is refused, or each of its tensors is what its strides
// pick from the file.
#include <cstring>
#include <vector>

#include "tests/fuzz/support.h"
#include "worker/checkpoint/pytorch/pytorch_file.h"

namespace lockstep {
namespace {

// Where the element with this row-major index lies.
int64_t FileOffset(const StoredTensor& tensor, int64_t index, int element_bytes) {
  if (tensor.strides.empty()) return tensor.file_offset + index * element_bytes;
  int64_t offset = tensor.file_offset;
  for (size_t axis = tensor.shape.size(); axis-- > 0; index /= tensor.shape[axis]) {
    offset += index % tensor.shape[axis] * tensor.strides[axis] * element_bytes;
  }
  return offset;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const MemoryFile input(AsText(data, size));
  const auto file = PytorchFile::Open(input.path());
  if (!file.ok()) {
    CheckRefusal(file.status());
    return 0;
  }
  for (const auto& [name, tensor] : file->tensors()) {
    CHECK_LE(tensor.num_bytes, static_cast<int64_t>(size));
    std::vector<std::byte> contents(tensor.num_bytes);
    CHECK_EQ(file->Read(tensor, 0, contents), absl::OkStatus());
    const int element_bytes = tensor.element_bytes();
    for (int64_t i = 0; i < tensor.num_bytes / element_bytes; ++i) {
      const uint8_t* stored = data + FileOffset(tensor, i, element_bytes);
      CHECK_EQ(std::memcmp(&contents[i * element_bytes], stored, element_bytes), 0);
    }
  }
  return 0;
}

}  // namespace lockstep
