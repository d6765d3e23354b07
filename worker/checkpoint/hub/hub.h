#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

namespace lockstep {

struct ModelSource {
  std::string model;  // A folder or a hub id.
  std::string revision = "main";
};

enum class ModelFiles {
  kConfig,         // config.json, and any older quantization config.
  kAllButWeights,  // With the generation config, the tokenizer and the chat template.
  kAll,            // With the safetensors, or PyTorch's files where there are none.
};

// The folder that holds `files` of the model: the given one, or a snapshot in the Hugging Face
// cache. Downloads what the cache lacks, with progress on stderr. Several processes may ask for
// one model at once; each file is fetched once.
//
// It makes no request if the cache is known to hold all of `files`, and otherwise stays with the
// commit that the cache has begun. Without the hub, a snapshot that has the config, the tokenizer
// and the weights (as far as they are asked for) will do.
absl::StatusOr<std::filesystem::path> LocateModel(const ModelSource& source, ModelFiles files);

// The same, but asks the hub what the revision is now, even if the cache could answer, and
// replaces cached files of the wrong size. The revision moves only once all of it has arrived.
absl::StatusOr<std::filesystem::path> DownloadModel(const ModelSource& source);

}  // namespace lockstep
