// The JSON documents that name a repository's files.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include <absl/status/statusor.h>

namespace lockstep::hub {

using FileNames = std::set<std::string>;

struct Listing {
  std::string commit;
  FileNames files;  // Unchecked: most never become a path.
};

// The hub's description of a revision, if `json` is one.
std::optional<Listing> ParseListing(const std::string& json);

// The listing that huggingface_hub keeps under trees/, if it is there and in a format we know.
std::optional<FileNames> ReadCachedListing(const std::filesystem::path& path);

// The files that an index of weights names, each a contained path.
absl::StatusOr<FileNames> ReadShardNames(const std::filesystem::path& index);

}  // namespace lockstep::hub
