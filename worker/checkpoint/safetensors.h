// The safetensors format: eight bytes of length, a JSON header, then the tensors end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {

struct StoredTensor {
  std::string dtype;  // As the format spells it: "BF16", "I32".
  std::vector<int64_t> shape;
  int64_t file_offset = 0;
  int64_t num_bytes = 0;

  int element_bytes() const;  // Rounded up.
};

// An open file whose header has been checked: the tensors cover its data exactly.
// Any thread may read. Nothing is mapped, so a rank's memory holds only what it asked for, and a
// file that shrinks gives an error rather than a signal.
class SafetensorsFile {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  static absl::StatusOr<SafetensorsFile> Open(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const Tensors& tensors() const { return tensors_; }
  const StoredTensor* Find(absl::string_view name) const;  // Null if there is none.

  // Fills `out` from `offset` bytes into one of this file's tensors.
  absl::Status Read(const StoredTensor& tensor, int64_t offset, std::span<std::byte> out) const;

  // The whole of an F32 or I32 tensor.
  template <typename T>
    requires std::is_same_v<T, float> || std::is_same_v<T, int32_t>
  absl::StatusOr<std::vector<T>> ReadAll(absl::string_view name) const {
    const absl::string_view dtype = std::is_same_v<T, float> ? "F32" : "I32";
    const StoredTensor* tensor = Find(name);
    if (tensor == nullptr || tensor->dtype != dtype) {
      return InvalidArgument(path_.string(), " has no ", dtype, " tensor ", name);
    }
    std::vector<T> values(tensor->num_bytes / sizeof(T));
    RETURN_IF_ERROR(Read(*tensor, 0, std::as_writable_bytes(std::span(values))));
    return values;
  }

 private:
  SafetensorsFile() = default;

  absl::Status ReadAt(int64_t file_offset, std::span<std::byte> out) const;
  absl::StatusOr<std::string> ReadHeader(int64_t file_bytes) const;

  std::filesystem::path path_;
  UniqueFd fd_;
  Tensors tensors_;
};

// The `weight_map` of a model.safetensors.index.json: for each tensor, the file that holds it.
absl::StatusOr<std::map<std::string, std::string>> ReadSafetensorsIndex(
    const std::filesystem::path& path);

// "[2, 3]"
std::string FormatShape(std::span<const int64_t> shape);

}  // namespace lockstep
