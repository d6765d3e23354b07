#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "tests/checkpoint/support.h"
#include "tests/support/files.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {

// A fixture model in memory, to be edited and saved as another folder.
class ModelCopy {
 public:
  struct Tensor {
    std::string dtype;
    std::vector<int64_t> shape;
    std::string bytes;
  };

  explicit ModelCopy(const std::string& name, const char* kind = "models")
      : config(ReadModelConfig(Fixture(kind) / name).value()) {
    std::filesystem::copy(Fixture(kind) / name / "config.json", folder_.path());
    for (const auto& entry : std::filesystem::directory_iterator(Fixture(kind) / name)) {
      const std::filesystem::path& path = entry.path();
      if (path.extension() != ".safetensors" || path.stem() == "reference") continue;
      const SafetensorsFile file = SafetensorsFile::Open(path).value();
      const std::string bytes = ReadTextFile(path).value();
      for (const auto& [key, stored] : file.tensors()) {
        tensors[key] = {stored.dtype, stored.shape,
                        bytes.substr(stored.file_offset, stored.num_bytes)};
      }
    }
  }

  void Rename(absl::string_view from, absl::string_view to) {
    for (auto& [name, tensor] : std::exchange(tensors, {})) {
      tensors[absl::StrReplaceAll(name, {{from, to}})] = std::move(tensor);
    }
  }

  absl::StatusOr<std::unique_ptr<Checkpoint>> Open() const {
    std::vector<std::string> entries;
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      entries.push_back(absl::StrCat("\"", name, R"(": {"dtype": ")", tensor.dtype,
                                     R"(", "shape": )", FormatShape(tensor.shape),
                                     R"(, "data_offsets": [)", data.size(), ", ",
                                     data.size() + tensor.bytes.size(), "]}"));
      data += tensor.bytes;
    }
    folder_.Write("model.safetensors",
                  SafetensorsBytes("{" + absl::StrJoin(entries, ",") + "}", data));
    return OpenCheckpoint(folder_.path(), config);
  }

  const TempFolder& folder() const { return folder_; }

  ModelConfig config;
  std::map<std::string, Tensor> tensors;

 private:
  TempFolder folder_;
};

}  // namespace lockstep
