#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/checkpoint/safetensors.h"

namespace lockstep {

// The tensors of a model folder by name, whether in one file or in the shards of an index.
// Any thread may call it.
class WeightFiles {
 public:
  // Valid as long as the WeightFiles, even if that moves.
  struct Entry {
    const SafetensorsFile* file;
    const StoredTensor* tensor;
  };

  static absl::StatusOr<WeightFiles> Open(const std::filesystem::path& folder);

  const Entry* Find(absl::string_view name) const;  // Null if there is none.

 private:
  WeightFiles() = default;

  absl::Status AddFile(const std::filesystem::path& path);
  absl::Status AddShards(const std::filesystem::path& index_path);

  std::map<std::filesystem::path, SafetensorsFile> files_;
  absl::flat_hash_map<std::string, Entry> entries_;
};

}  // namespace lockstep
