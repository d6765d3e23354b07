// A file is refused, or its tensors can be read and account for every byte after the header.
#include <cstring>
#include <vector>

#include "tests/fuzz/support.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const MemoryFile input(AsText(data, size));
  const auto file = SafetensorsFile::Open(input.path());
  if (!file.ok()) {
    CheckRefusal(file.status());
    return 0;
  }
  uint64_t covered = 0;
  std::memcpy(&covered, data, sizeof(covered));
  covered += sizeof(covered);
  for (const auto& [name, tensor] : file->tensors()) {
    std::vector<std::byte> contents(tensor.num_bytes);
    CHECK_EQ(file->Read(tensor, 0, contents), absl::OkStatus());
    covered += tensor.num_bytes;
  }
  CHECK_EQ(covered, size);
  return 0;
}

}  // namespace lockstep
