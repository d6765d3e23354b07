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
  if (!Tokenizer::Exists(folder)) {
    return absl::NotFoundError(
        absl::StrCat(options.source.model,
                     " has no tokenizer.json, vocab.json with merges.txt, or tokenizer.model; ",
                     "transformers' save_pretrained writes one"));
  }
  return LocateModel(options.source, ModelFiles::kAll);
}

}  // namespace lockstep
