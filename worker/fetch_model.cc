#include "worker/fetch_model.h"

#include "worker/base/status.h"
#include "worker/checkpoint/binary_file.h"
#include "worker/checkpoint/hub/hub.h"
#include "worker/checkpoint/model_config.h"
#include "worker/plan/job_checks.h"
#include "worker/text/tokenizer_folder.h"

namespace lockstep {
namespace {

// The usual ways in which a copy or a clone leaves a tokenizer behind. Messages call the folder
// `name`.
absl::Status CheckTokenizerFiles(const std::filesystem::path& folder, const std::string& name) {
  ASSIGN_OR_RETURN(const std::filesystem::path file, FindTokenizerFile(folder, name));
  return BinaryFile::Open(file).status();  // It may be an LFS pointer.
}

}  // namespace

absl::StatusOr<std::filesystem::path> FetchModel(const JobOptions& options, int num_ranks) {
  RETURN_IF_ERROR(CheckOptions(options.engine));
  ASSIGN_OR_RETURN(auto folder, LocateModel(options.source, ModelFiles::kConfig));
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  RETURN_IF_ERROR(CheckJob(config, options.engine, num_ranks));
  ASSIGN_OR_RETURN(folder, LocateModel(options.source, ModelFiles::kAllButWeights));
  if (options.engine.load_format == LoadFormat::kDummy) return folder;
  if (options.tokenizer.model.empty()) {
    RETURN_IF_ERROR(CheckTokenizerFiles(folder, options.source.model));
  }
  return LocateModel(options.source, ModelFiles::kAll);
}

absl::StatusOr<std::filesystem::path> FetchTokenizer(const JobOptions& options) {
  ModelSource source = options.tokenizer;
  if (source.model.empty() && source.revision.empty()) return std::filesystem::path();
  if (source.model.empty()) source.model = options.source.model;
  if (source.revision.empty()) {
    source.revision = source.model == options.source.model ? options.source.revision : "main";
  }
  std::error_code ignored;
  absl::StatusOr<std::filesystem::path> folder = source.model;  // It needs no config.json.
  if (!is_directory(*folder, ignored)) folder = LocateModel(source, ModelFiles::kAllButWeights);
  const absl::Status status =
      folder.ok() ? CheckTokenizerFiles(*folder, source.model) : folder.status();
  if (!status.ok()) return WithContext("--tokenizer", status);
  return folder;
}

}  // namespace lockstep
