#include "worker/checkpoint/hub/listing.h"

#include <cstdint>
#include <string_view>

#include <simdjson.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"
#include "worker/checkpoint/shard_index.h"

namespace lockstep::hub {

// simdjson, because these objects can have 100,000 keys and Json finds a key by linear search.
namespace dom = simdjson::dom;
using simdjson::SUCCESS;

std::optional<Listing> ParseListing(const std::string& json) {
  dom::parser parser;
  const auto root = parser.parse(json);
  std::string_view commit;
  dom::array siblings;
  if (root["sha"].get(commit) != SUCCESS || root["siblings"].get(siblings) != SUCCESS) return {};
  Listing listing{.commit = std::string(commit)};
  if (!IsSha1(listing.commit)) return {};
  for (const dom::element sibling : siblings) {
    std::string_view name;
    if (sibling["rfilename"].get(name) != SUCCESS) return {};
    listing.files.emplace(name);
  }
  return listing;
}

std::optional<FileNames> ReadCachedListing(const std::filesystem::path& path) {
  dom::parser parser;
  const auto root = parser.load(path.string());
  int64_t version = 0;
  dom::object files;
  if (root["format_version"].get(version) != SUCCESS || version != 1) return {};
  if (root["files"].get(files) != SUCCESS) return {};
  FileNames names;
  for (const dom::key_value_pair file : files) names.emplace(file.key);
  return names;
}

absl::StatusOr<FileNames> ReadShardNames(const std::filesystem::path& index) {
  ASSIGN_OR_RETURN(const auto weight_map, ReadShardIndex(index));
  if (weight_map.empty()) return InvalidArgument(index.string(), " has an empty weight_map");
  FileNames shards;
  for (const auto& [tensor, shard] : weight_map) shards.insert(shard);
  for (const std::string& shard : shards) {
    if (!IsContainedPath(shard)) {
      return InvalidArgument(index.string(), " names ", Quoted(shard),
                             ", which is not a path inside the model's folder");
    }
  }
  return shards;
}

}  // namespace lockstep::hub
