#include "worker/checkpoint/weight_files.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <glog/logging.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/pytorch/pytorch_file.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/checkpoint/shard_index.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Laxer than hub::IsContainedPath, whose paths are written to: "./a" will do here.
bool StaysInFolder(const std::string& name) {
  const fs::path path = name;
  return path.is_relative() && path.has_filename() &&
         std::count(path.begin(), path.end(), "..") == 0 &&
         std::ranges::none_of(name, absl::ascii_iscntrl);
}

// A file named like model-00001-of-00002.safetensors. Empty if there is none.
std::string AnyShard(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator file(folder, error); file != end(file); file.increment(error)) {
    std::string name = file->path().filename();
    const bool is_weights = name.ends_with(".safetensors") || name.ends_with(".bin");
    if (is_weights && absl::StrContains(name, "-of-")) return name;
  }
  return "";
}

template <typename Format>
absl::StatusOr<TensorFile> OpenAs(const fs::path& path) {
  return Format::Open(path);
}

// A few columns at a time go through a buffer that stays in the cache, and leave it as whole cache
// lines.
template <typename T>
absl::Status ReadTransposedAs(WeightFiles::Entry tensor, Range rows, Range columns, void* out) {
  constexpr int kTileColumns = 32;
  std::vector<T> tile(size_t{kTileColumns} * rows.size());
  for (int first = columns.begin; first < columns.end; first += kTileColumns) {
    const Range part = {first, std::min(first + kTileColumns, columns.end)};
    RETURN_IF_ERROR(tensor.ReadSlice(part, rows, tile.data()));
    for (int64_t row = 0; row < rows.size(); ++row) {
      T* line = static_cast<T*>(out) + row * columns.size() + (first - columns.begin);
      for (int i = 0; i < part.size(); ++i) line[i] = tile[i * rows.size() + row];
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WeightFiles::Entry::ReadTransposed(Range rows, Range columns, void* out) const {
  const int element_bytes = tensor->element_bytes();
  if (element_bytes == 1) return ReadTransposedAs<uint8_t>(*this, rows, columns, out);
  if (element_bytes == 2) return ReadTransposedAs<uint16_t>(*this, rows, columns, out);
  CHECK_EQ(element_bytes, 4);
  return ReadTransposedAs<uint32_t>(*this, rows, columns, out);
}

absl::StatusOr<WeightFiles> WeightFiles::Open(const fs::path& folder) {
  static constexpr std::pair<const char*, Opener> kFormats[] = {
      {"model.safetensors", OpenAs<SafetensorsFile>},
      {"pytorch_model.bin", OpenAs<PytorchFile>},
  };
  for (const auto& [name, open] : kFormats) {
    const fs::path single = folder / name;
    const fs::path index = folder / absl::StrCat(name, ".index.json");
    if (!IsPresent(single) && !IsPresent(index)) continue;
    WeightFiles files;
    RETURN_IF_ERROR(IsPresent(single) ? files.AddFile(single, open) : files.AddShards(index, open));
    return files;
  }
  if (const std::string shard = AnyShard(folder); !shard.empty()) {
    return absl::NotFoundError(
        absl::StrCat(folder.string(), " has the shard ", Quoted(shard), " but not its index, ",
                     shard.ends_with(".bin") ? "pytorch_model.bin" : "model.safetensors",
                     ".index.json; download or copy that too"));
  }
  return absl::NotFoundError(absl::StrCat(
      folder.string(), " has neither model.safetensors nor pytorch_model.bin, nor an index of ",
      "their shards; rename a lone weights file to one of these, or run without weights with ",
      "`--load-format dummy`"));
}

const WeightFiles::Entry* WeightFiles::Find(absl::string_view name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

absl::Status WeightFiles::AddFile(const fs::path& path, Opener open) {
  ASSIGN_OR_RETURN(TensorFile opened, open(path));
  const TensorFile& file = files_.emplace(path, std::move(opened)).first->second;
  for (const auto& [name, tensor] : file.tensors()) entries_[name] = {&file, &tensor};
  return absl::OkStatus();
}

absl::Status WeightFiles::AddShards(const fs::path& index_path, Opener open) {
  ASSIGN_OR_RETURN(const auto index, ReadShardIndex(index_path));
  for (const auto& [name, shard] : index) {
    if (!StaysInFolder(shard)) {
      return InvalidArgument(index_path.string(), " lists ", Quoted(shard),
                             ", which is not a file of the model's folder");
    }
    const fs::path path = index_path.parent_path() / shard;
    if (!files_.contains(path)) {
      if (!IsPresent(path)) {
        return absl::NotFoundError(absl::StrCat(index_path.string(), " lists the shard ",
                                                Quoted(shard),
                                                ", which is missing; download or copy it again"));
      }
      ASSIGN_OR_RETURN(TensorFile opened, open(path));
      files_.emplace(path, std::move(opened));
    }
    // An index may list a tied head that was never saved. What the model needs is checked later.
    const TensorFile& file = files_.at(path);
    if (const StoredTensor* tensor = file.Find(name)) entries_[name] = {&file, tensor};
  }
  return absl::OkStatus();
}

}  // namespace lockstep
