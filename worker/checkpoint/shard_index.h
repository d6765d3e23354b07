#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <absl/status/statusor.h>

namespace lockstep {

// The `weight_map` of a model.safetensors.index.json or a pytorch_model.bin.index.json: for each
// tensor, the file that holds it. The caller checks those names before it makes paths of them.
absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(
    const std::filesystem::path& path);

}  // namespace lockstep
