#include "worker/fetch_model.h"

#include "worker/base/status.h"
#include "worker/checkpoint/hub/hub.h"
#include "worker/checkpoint/model_config.h"
#include "worker/plan/job_plan.h"
#include "worker/text/tokenizer.h"

namespace lockstep {

absl::StatusOr<std::filesystem::path> FetchModel(const JobOptions& options, int num_ranks) {
  RETURN_IF_ERROR(CheckOptions(options.engine));
  ASSIGN_OR_RETURN(auto folder, LocateModel(options.source, ModelFiles::kConfig));
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  RETURN_IF_ERROR(CheckJob(config, options.engine, num_ranks));
  ASSIGN_OR_RETURN(folder, LocateModel(options.source, ModelFiles::kAllButWeights));
  if (options.engine.load_format == LoadFormat::kDummy) return folder;
  if (options.tokenizer.model.empty() && !Tokenizer::Exists(folder)) {
    return absl::NotFoundError(
        absl::StrCat(options.source.model,
                     " has no tokenizer.json, vocab.json with merges.txt, or tokenizer.model; ",
                     "transformers' save_pretrained writes one"));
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
  if (!folder.ok()) return WithContext("--tokenizer", folder.status());
  if (Tokenizer::Exists(*folder)) return folder;
  return absl::NotFoundError(absl::StrCat("--tokenizer: ", source.model, " has no tokenizer"));
}

}  // namespace lockstep
