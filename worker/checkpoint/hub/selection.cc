#include "worker/checkpoint/hub/selection.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <optional>

#include <absl/functional/function_ref.h>
#include <absl/strings/match.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"

namespace lockstep::hub {
namespace {

constexpr char kTemplateFolder[] = "additional_chat_templates/";

// Where AutoGPTQ and AutoAWQ recorded a quantization before config.json did.
constexpr std::array kQuantizationFiles = {"quantize_config.json", "quant_config.json"};

// Read if the repository has them.
constexpr std::array kTextFiles = {
    "tokenizer_config.json", "special_tokens_map.json", "generation_config.json",
    "chat_template.jinja",   "chat_template.json",
};

constexpr char kTokenizerFile[] = "tokenizer.json";
constexpr char kVocabFile[] = "vocab.json";
constexpr char kMergesFile[] = "merges.txt";
constexpr char kSentencePieceFile[] = "tokenizer.model";
constexpr char kAddedTokensFile[] = "added_tokens.json";

// Weights come as one file, or as an index and the shards that it names.
struct WeightFormat {
  const char* single;
  const char* index;

  bool IsIn(const Snapshot& snapshot) const { return snapshot.Has(single) || snapshot.Has(index); }
  bool IsIn(const FileNames& listing) const {
    return listing.contains(single) || listing.contains(index);
  }
};

constexpr WeightFormat kSafetensors = {"model.safetensors", "model.safetensors.index.json"};
constexpr WeightFormat kPytorch = {"pytorch_model.bin", "pytorch_model.bin.index.json"};

// What the cache alone can tell of the files in a commit.
class Records {
 public:
  explicit Records(const Snapshot& snapshot)
      : snapshot_(snapshot), listing_(snapshot.CachedListing()) {}

  const std::optional<FileNames>& listing() const { return listing_; }

  bool MayExist(const std::string& name) const {
    return snapshot_.Has(name) ||
           (!snapshot_.IsMarkedAbsent(name) && (!listing_ || listing_->contains(name)));
  }

  bool MayLack(const std::string& name) const { return !snapshot_.Has(name) && MayExist(name); }

  // For a file that a model can run without.
  void NoteIfLacking(const std::string& name, Gaps& gaps) const {
    if (MayLack(name)) (listing_ ? gaps.optional : gaps.doubtful).push_back(name);
  }

 private:
  const Snapshot& snapshot_;
  const std::optional<FileNames> listing_;
};

// The files of the form of tokenizer that we prefer, among those that a commit may have.
std::vector<std::string> TokenizerFiles(absl::FunctionRef<bool(const char*)> may_exist) {
  if (may_exist(kTokenizerFile)) return {kTokenizerFile};
  if (may_exist(kVocabFile) && may_exist(kMergesFile)) {
    return {kAddedTokensFile, kVocabFile, kMergesFile};
  }
  return {kAddedTokensFile, kSentencePieceFile};
}

std::vector<std::string> NamedTemplates(const FileNames& listing) {
  std::vector<std::string> names;
  for (const std::string& name : listing) {
    if (absl::StartsWith(name, kTemplateFolder) && IsContainedPath(name)) names.push_back(name);
  }
  return names;
}

void FindTextGaps(const Snapshot& snapshot, const Records& records, Gaps& gaps) {
  // Any form of the tokenizer will do until the preferred one arrives.
  const bool has_older_form =
      (snapshot.Has(kVocabFile) && snapshot.Has(kMergesFile)) || snapshot.Has(kSentencePieceFile);
  for (const std::string& name :
       TokenizerFiles([&](const char* file) { return records.MayExist(file); })) {
    if (has_older_form || name == kAddedTokensFile) {
      records.NoteIfLacking(name, gaps);
    } else if (records.MayLack(name)) {
      gaps.essential.push_back(name);
    }
  }
  for (const char* name : kTextFiles) records.NoteIfLacking(name, gaps);
  // Without a listing, the files above vouch for these: transformers fetches them together, and
  // FillSnapshot fetches these first.
  if (!records.listing()) return;
  for (const std::string& name : NamedTemplates(*records.listing())) {
    records.NoteIfLacking(name, gaps);
  }
}

void FindQuantizationGaps(const Snapshot& snapshot, const Records& records, Gaps& gaps) {
  const std::string config = ReadTextFile(snapshot.folder() / kConfigFile).value_or("");
  if (absl::StrContains(config, R"("quantization_config")")) return;
  // Whoever fetched the weights fetched what it takes to read them.
  if (!records.listing() && (kSafetensors.IsIn(snapshot) || kPytorch.IsIn(snapshot))) return;
  for (const char* name : kQuantizationFiles) {
    if (!records.MayLack(name)) continue;
    (records.listing() ? gaps.essential : gaps.doubtful).emplace_back(name);
  }
}

void FindWeightGaps(const Snapshot& snapshot, const Records& records, Gaps& gaps) {
  const WeightFormat& format = kSafetensors.IsIn(snapshot) ? kSafetensors : kPytorch;
  if (&format == &kPytorch) {  // These will do, unless there are safetensors to be had.
    records.NoteIfLacking(kSafetensors.single, gaps);
    records.NoteIfLacking(kSafetensors.index, gaps);
  }
  if (snapshot.Has(format.single)) return;
  const absl::StatusOr<FileNames> shards = ReadShardNames(snapshot.folder() / format.index);
  if (!shards.ok()) {
    gaps.essential.emplace_back("the weights");
    return;
  }
  for (const std::string& shard : *shards) {
    if (!snapshot.Has(shard)) gaps.essential.push_back(shard);
  }
}

// Of a repository with both forms, the single file, unless someone has begun on the shards.
bool UsesIndex(const Snapshot& snapshot, const FileNames& listing, const WeightFormat& format) {
  if (!listing.contains(format.index)) return false;
  return !listing.contains(format.single) ||
         (snapshot.Has(format.index) && !snapshot.Has(format.single));
}

absl::Status AddShards(const Snapshot& snapshot, const FileNames& listing, const char* index,
                       std::vector<std::string>& names) {
  ASSIGN_OR_RETURN(const FileNames shards, ReadShardNames(snapshot.folder() / index));
  for (const std::string& shard : shards) {
    if (!listing.contains(shard)) {
      return absl::NotFoundError(absl::StrCat(
          index, " names ", Quoted(shard), ", which the repository lacks; try another revision"));
    }
    names.push_back(shard);
  }
  return absl::OkStatus();
}

// Whether the commit has a file. If not, the cache is told, so that Records can answer next time.
bool Probe(const Snapshot& snapshot, const FileNames& listing, const std::string& name) {
  if (listing.contains(name)) return true;
  snapshot.MarkAbsent(name).IgnoreError();  // In a read-only cache, this only means asking again.
  return false;
}

}  // namespace

Gaps FindGaps(const Snapshot& snapshot, ModelFiles files) {
  Gaps gaps;
  if (!snapshot.Has(kConfigFile)) gaps.essential.emplace_back(kConfigFile);
  const Records records(snapshot);
  FindQuantizationGaps(snapshot, records, gaps);
  if (files != ModelFiles::kConfig) FindTextGaps(snapshot, records, gaps);
  if (files == ModelFiles::kAll) FindWeightGaps(snapshot, records, gaps);
  return gaps;
}

absl::Status FillSnapshot(HubClient& client, const Snapshot& snapshot, const FileNames& listing,
                          ModelFiles files, DownloadOptions options) {
  if (!listing.contains(kConfigFile)) {
    return absl::NotFoundError(
        "the repository has no config.json; choose one in the transformers format");
  }
  const bool with_weights = files == ModelFiles::kAll;
  const WeightFormat& format = kSafetensors.IsIn(listing) ? kSafetensors : kPytorch;
  if (with_weights && !format.IsIn(listing)) {
    return absl::NotFoundError(absl::StrCat(
        "the repository has neither ", kSafetensors.single, " nor ", kPytorch.single,
        ", nor an index of their shards; choose a model or revision with such weights"));
  }
  const auto exists = [&](const std::string& name) { return Probe(snapshot, listing, name); };
  DownloadOptions quietly = options;
  quietly.show_progress = false;
  // Before config.json, which would pass for that of a float model without them.
  for (const char* name : kQuantizationFiles) {
    if (exists(name)) RETURN_IF_ERROR(DownloadFiles(client, snapshot, {name}, quietly));
  }
  if (files == ModelFiles::kConfig) return DownloadFiles(client, snapshot, {kConfigFile}, quietly);

  const bool with_index = with_weights && UsesIndex(snapshot, listing, format);
  std::vector<std::string> first = NamedTemplates(listing);
  if (with_index) first.emplace_back(format.index);
  RETURN_IF_ERROR(DownloadFiles(client, snapshot, first, quietly));

  std::vector<std::string> rest = {kConfigFile};
  std::ranges::copy_if(TokenizerFiles(exists), std::back_inserter(rest), exists);
  std::ranges::copy_if(kTextFiles, std::back_inserter(rest), exists);
  if (&format == &kPytorch) {
    snapshot.MarkAbsent(kSafetensors.single).IgnoreError();
    snapshot.MarkAbsent(kSafetensors.index).IgnoreError();
  }
  if (with_index) {
    RETURN_IF_ERROR(AddShards(snapshot, listing, format.index, rest));
  } else if (with_weights) {
    rest.emplace_back(format.single);
  }
  return DownloadFiles(client, snapshot, rest, options);
}

}  // namespace lockstep::hub
