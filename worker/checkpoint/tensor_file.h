// What the formats of weight files have in common once their headers are read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/checkpoint/binary_file.h"

namespace lockstep {

inline constexpr size_t kMaxDimensions = 16;

struct StoredTensor {
  std::string dtype;  // As safetensors spells it: "BF16", "I32".
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In elements. Empty if the tensor is dense and row-major.
  int64_t file_offset = 0;       // Of the first element.
  int64_t num_bytes = 0;         // Of a dense copy; never more than the file has.

  int element_bytes() const;  // Rounded up.

  // As a matrix, whose rows span every dimension but the last. A vector counts as a column.
  int64_t num_columns() const { return shape.size() < 2 ? 1 : shape.back(); }
};

// The half-open interval [begin, end), of rows, columns or bytes.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// A file, and tensors that have been checked to lie within it. Any thread may read. Whatever a
// tensor's strides, what is read is dense and row-major.
class TensorFile {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  TensorFile(BinaryFile file, Tensors tensors)
      : file_(std::move(file)), tensors_(std::move(tensors)) {}

  const std::filesystem::path& path() const { return file_.path(); }
  const Tensors& tensors() const { return tensors_; }
  const StoredTensor* Find(absl::string_view name) const;  // Null if there is none.

  // Fills `out` from `offset` bytes into one of this file's tensors.
  absl::Status Read(const StoredTensor& tensor, int64_t offset, std::span<std::byte> out) const;

  absl::Status ReadSlice(const StoredTensor& tensor, Interval rows, Interval columns,
                         std::byte* out) const;

 private:
  BinaryFile file_;
  Tensors tensors_;
};

// None if safetensors has no such type.
std::optional<int> ElementBits(absl::string_view dtype);

// "[2, 3]"
std::string FormatShape(std::span<const int64_t> shape);

}  // namespace lockstep
