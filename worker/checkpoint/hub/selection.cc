#include "worker/checkpoint/hub/selection.h"

#include <array>
#include <optional>

#include <absl/strings/match.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"

namespace lockstep::hub {
namespace {

constexpr char kTokenizerFile[] = "tokenizer.json";
constexpr char kWeightsFile[] = "model.safetensors";
constexpr char kIndexFile[] = "model.safetensors.index.json";
constexpr char kTemplateFolder[] = "additional_chat_templates/";

// Where AutoGPTQ and AutoAWQ recorded a quantization before config.json did.
constexpr std::array kQuantizationFiles = {"quantize_config.json", "quant_config.json"};

// Read if the repository has them.
constexpr std::array kTextFiles = {
    kTokenizerFile,           "tokenizer_config.json", "special_tokens_map.json",
    "generation_config.json", "chat_template.jinja",   "chat_template.json",
};

std::vector<std::string> NamedTemplates(const FileNames& listing) {
  std::vector<std::string> names;
  for (const std::string& name : listing) {
    if (absl::StartsWith(name, kTemplateFolder) && IsContainedPath(name)) names.push_back(name);
  }
  return names;
}

void FindTextGaps(const Snapshot& snapshot, Gaps& gaps) {
  const std::optional<FileNames> listing = snapshot.CachedListing();
  for (const std::string name : kTextFiles) {
    if (snapshot.Has(name) || snapshot.IsMarkedAbsent(name)) continue;
    if (listing && !listing->contains(name)) continue;
    (name == kTokenizerFile ? gaps.essential
     : listing              ? gaps.optional
                            : gaps.doubtful)
        .push_back(name);
  }
  // Without a listing, the files above vouch for these: transformers fetches them together, and
  // FillSnapshot fetches these first.
  if (!listing) return;
  for (const std::string& name : NamedTemplates(*listing)) {
    if (!snapshot.Has(name)) gaps.optional.push_back(name);
  }
}

void FindQuantizationGaps(const Snapshot& snapshot, Gaps& gaps) {
  const std::string config = ReadTextFile(snapshot.folder() / kConfigFile).value_or("");
  if (absl::StrContains(config, R"("quantization_config")")) return;
  const std::optional<FileNames> listing = snapshot.CachedListing();
  // Whoever fetched the weights fetched what it takes to read them.
  if (!listing && (snapshot.Has(kWeightsFile) || snapshot.Has(kIndexFile))) return;
  for (const std::string name : kQuantizationFiles) {
    if (snapshot.Has(name) || snapshot.IsMarkedAbsent(name)) continue;
    if (!listing) gaps.doubtful.push_back(name);
    if (listing && listing->contains(name)) gaps.essential.push_back(name);
  }
}

void FindWeightGaps(const Snapshot& snapshot, Gaps& gaps) {
  if (snapshot.Has(kWeightsFile)) return;
  const absl::StatusOr<FileNames> shards = ReadShardNames(snapshot.folder() / kIndexFile);
  if (!shards.ok()) {
    gaps.essential.emplace_back("the safetensors weights");
    return;
  }
  for (const std::string& shard : *shards) {
    if (!snapshot.Has(shard)) gaps.essential.push_back(shard);
  }
}

// Of a repository with both forms, the single file, unless someone has begun on the shards.
bool UsesIndex(const Snapshot& snapshot, const FileNames& listing) {
  if (!listing.contains(kIndexFile)) return false;
  return !listing.contains(kWeightsFile) ||
         (snapshot.Has(kIndexFile) && !snapshot.Has(kWeightsFile));
}

absl::Status AddShards(const Snapshot& snapshot, const FileNames& listing,
                       std::vector<std::string>& names) {
  ASSIGN_OR_RETURN(const FileNames shards, ReadShardNames(snapshot.folder() / kIndexFile));
  for (const std::string& shard : shards) {
    if (!listing.contains(shard)) {
      return absl::NotFoundError(
          absl::StrCat(kIndexFile, " names ", Quoted(shard),
                       ", which the repository lacks; try another revision"));
    }
    names.push_back(shard);
  }
  return absl::OkStatus();
}

}  // namespace

Gaps FindGaps(const Snapshot& snapshot, ModelFiles files) {
  Gaps gaps;
  if (!snapshot.Has(kConfigFile)) gaps.essential.emplace_back(kConfigFile);
  FindQuantizationGaps(snapshot, gaps);
  if (files != ModelFiles::kConfig) FindTextGaps(snapshot, gaps);
  if (files == ModelFiles::kAll) FindWeightGaps(snapshot, gaps);
  return gaps;
}

absl::Status FillSnapshot(HubClient& client, const Snapshot& snapshot, const FileNames& listing,
                          ModelFiles files, DownloadOptions options) {
  if (!listing.contains(kConfigFile)) {
    return absl::NotFoundError(
        "the repository has no config.json; choose one in the transformers format, with "
        "safetensors weights");
  }
  const bool with_weights = files == ModelFiles::kAll;
  if (with_weights && !listing.contains(kWeightsFile) && !listing.contains(kIndexFile)) {
    return absl::NotFoundError(
        absl::StrCat("the repository has neither ", kWeightsFile, " nor ", kIndexFile,
                     "; choose a model or revision with safetensors weights"));
  }
  DownloadOptions quietly = options;
  quietly.show_progress = false;
  // Before config.json, which would pass for that of a float model without them.
  for (const char* name : kQuantizationFiles) {
    if (listing.contains(name)) {
      RETURN_IF_ERROR(DownloadFiles(client, snapshot, {name}, quietly));
    } else {
      snapshot.MarkAbsent(name).IgnoreError();
    }
  }
  if (files == ModelFiles::kConfig) return DownloadFiles(client, snapshot, {kConfigFile}, quietly);

  const bool with_index = with_weights && UsesIndex(snapshot, listing);
  std::vector<std::string> first = NamedTemplates(listing);
  if (with_index) first.emplace_back(kIndexFile);
  RETURN_IF_ERROR(DownloadFiles(client, snapshot, first, quietly));

  std::vector<std::string> rest = {kConfigFile};
  for (const char* name : kTextFiles) {
    if (listing.contains(name)) rest.emplace_back(name);
  }
  if (with_index) {
    RETURN_IF_ERROR(AddShards(snapshot, listing, rest));
  } else if (with_weights) {
    rest.emplace_back(kWeightsFile);
  }
  RETURN_IF_ERROR(DownloadFiles(client, snapshot, rest, options));

  for (const char* name : kTextFiles) {
    // In a read-only cache, this only means asking again next time.
    if (!listing.contains(name)) snapshot.MarkAbsent(name).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace lockstep::hub
