#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "kernels/types.h"
#include "worker/base/status.h"
#include "worker/checkpoint/tensor_file.h"

namespace lockstep {

// The tensors of a model folder by name, whether in one file or in the shards of an index: from
// safetensors if the folder has them, and otherwise from PyTorch's files. Any thread may call it.
class WeightFiles {
 public:
  // Valid as long as the WeightFiles, even if that moves.
  struct Entry {
    const TensorFile* file;
    const StoredTensor* tensor;

    // Copies a slice to `out`, dense and row-major. A tensor of one dimension counts as a column.
    absl::Status ReadSlice(Range rows, Range columns, void* out) const {
      return file->ReadSlice(*tensor, {rows.begin, rows.end}, {columns.begin, columns.end},
                             static_cast<std::byte*>(out));
    }

    // The same for a slice of the transpose. Elements have at most 4 bytes.
    absl::Status ReadTransposed(Range rows, Range columns, void* out) const;

    // Elements by their place in row-major order, with the tensor's bytes taken as T.
    template <typename T>
    absl::StatusOr<std::vector<T>> ReadRun(int64_t first, int64_t count) const {
      std::vector<T> values(count);
      RETURN_IF_ERROR(
          file->Read(*tensor, first * sizeof(T), std::as_writable_bytes(std::span(values))));
      return values;
    }

    template <typename T>
    absl::StatusOr<std::vector<T>> ReadAll() const {
      return ReadRun<T>(0, tensor->num_bytes / sizeof(T));
    }
  };

  static absl::StatusOr<WeightFiles> Open(const std::filesystem::path& folder);

  const Entry* Find(absl::string_view name) const;  // Null if there is none.
  const absl::flat_hash_map<std::string, Entry>& entries() const { return entries_; }

 private:
  using Opener = absl::StatusOr<TensorFile> (*)(const std::filesystem::path&);

  WeightFiles() = default;

  absl::Status AddFile(const std::filesystem::path& path, Opener open);
  absl::Status AddShards(const std::filesystem::path& index_path, Opener open);

  std::map<std::filesystem::path, TensorFile> files_;
  absl::flat_hash_map<std::string, Entry> entries_;
};

}  // namespace lockstep
