#include "worker/checkpoint/weight_files.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include <absl/strings/ascii.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A broken link counts, so that opening it reports what is wrong.
bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool StaysInFolder(const std::string& name) {
  const fs::path path = name;
  return path.is_relative() && path.has_filename() &&
         std::count(path.begin(), path.end(), "..") == 0 &&
         std::ranges::none_of(name, absl::ascii_iscntrl);
}

absl::Status NoWeights(const fs::path& folder) {
  if (Exists(folder / "pytorch_model.bin") || Exists(folder / "pytorch_model.bin.index.json")) {
    return absl::UnimplementedError(absl::StrCat(
        folder.string(), " has its weights only as pytorch_model.bin, which is not supported yet; ",
        "save the model as safetensors"));
  }
  return absl::NotFoundError(
      absl::StrCat(folder.string(), " has neither model.safetensors nor ",
                   "model.safetensors.index.json; rename a lone weights file to the former, or run "
                   "without weights with `--load-format dummy`"));
}

}  // namespace

absl::Status WeightFiles::Entry::ReadSlice(Range rows, Range columns, void* out) const {
  const int64_t element_bytes = tensor->element_bytes();
  const int64_t width = tensor->shape.size() < 2 ? 1 : tensor->shape.back();
  // Whole rows adjoin in the file, and make a single read.
  const int rows_per_read = columns.size() == width ? rows.size() : 1;
  const size_t read_bytes = element_bytes * rows_per_read * columns.size();
  auto* bytes = static_cast<std::byte*>(out);
  for (int64_t row = rows.begin; row < rows.end; row += rows_per_read, bytes += read_bytes) {
    const int64_t offset = (row * width + columns.begin) * element_bytes;
    RETURN_IF_ERROR(file->Read(*tensor, offset, {bytes, read_bytes}));
  }
  return absl::OkStatus();
}

absl::StatusOr<WeightFiles> WeightFiles::Open(const fs::path& folder) {
  WeightFiles files;
  if (const fs::path single = folder / "model.safetensors"; Exists(single)) {
    RETURN_IF_ERROR(files.AddFile(single));
  } else if (const fs::path index = folder / "model.safetensors.index.json"; Exists(index)) {
    RETURN_IF_ERROR(files.AddShards(index));
  } else {
    return NoWeights(folder);
  }
  return files;
}

const WeightFiles::Entry* WeightFiles::Find(absl::string_view name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

absl::Status WeightFiles::AddFile(const fs::path& path) {
  ASSIGN_OR_RETURN(SafetensorsFile opened, SafetensorsFile::Open(path));
  const SafetensorsFile& file = files_.emplace(path, std::move(opened)).first->second;
  for (const auto& [name, tensor] : file.tensors()) entries_[name] = {&file, &tensor};
  return absl::OkStatus();
}

absl::Status WeightFiles::AddShards(const fs::path& index_path) {
  ASSIGN_OR_RETURN(const auto index, ReadSafetensorsIndex(index_path));
  for (const auto& [name, shard] : index) {
    if (!StaysInFolder(shard)) {
      return InvalidArgument(index_path.string(), " lists ", Quoted(shard),
                             ", which is not a file of the model's folder");
    }
    const fs::path path = index_path.parent_path() / shard;
    if (!files_.contains(path)) {
      if (!Exists(path)) {
        return absl::NotFoundError(absl::StrCat(index_path.string(), " lists the shard ",
                                                Quoted(shard),
                                                ", which is missing; download or copy it again"));
      }
      ASSIGN_OR_RETURN(SafetensorsFile opened, SafetensorsFile::Open(path));
      files_.emplace(path, std::move(opened));
    }
    // An index may list a tied head that was never saved. What the model needs is checked later.
    const SafetensorsFile& file = files_.at(path);
    if (const StoredTensor* tensor = file.Find(name)) entries_[name] = {&file, tensor};
  }
  return absl::OkStatus();
}

}  // namespace lockstep
