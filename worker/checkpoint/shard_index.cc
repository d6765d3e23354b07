#include "worker/checkpoint/shard_index.h"

#include <string_view>

#include <simdjson.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {

// simdjson, because an index can have 100,000 keys and Json finds a key by linear search.
absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(
    const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  simdjson::dom::parser parser;
  simdjson::dom::object weight_map;
  if (parser.parse(text)["weight_map"].get(weight_map) != simdjson::SUCCESS) {
    return InvalidArgument(path.string(), " is not a JSON object with a weight_map");
  }
  std::map<std::string, std::string> shards;
  for (const auto [key, value] : weight_map) {
    const std::string name(key);
    std::string_view shard;
    if (value.get(shard) != simdjson::SUCCESS) {
      return InvalidArgument(path.string(), " gives no file name for ", Quoted(name),
                             " in its weight_map");
    }
    shards[name] = shard;
  }
  return shards;
}

}  // namespace lockstep
